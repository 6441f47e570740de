name: none
local_alpha: false # true keeps α on the clients, so that only w is sent
