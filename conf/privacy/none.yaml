name: none
repeatable: false # true draws secure aggregation's secret rotation from the seed, which makes it no secret
local_alpha: false # true keeps α on the clients, so that only w is sent
