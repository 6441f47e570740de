name: none
repeatable: false # true draws the rotation of secure aggregation from the seed, so it hides nothing
local_alpha: false # true keeps α on the clients, so that only w is sent
