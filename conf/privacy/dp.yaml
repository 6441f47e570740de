name: dp
noise: null # the noise multiplier z; give this or epsilon
epsilon: null # a target for the whole run, search and retraining together
delta: 1.0e-5
clip: 1.0 # S, the largest norm of a client's update
alpha_share: 0.3 # the share of that norm that the architecture parameters α may use
repeatable: false # true draws noise and sampling from the seed, so anyone with the seed can remove the noise
local_alpha: false # true keeps α on the clients, so that only w is sent
