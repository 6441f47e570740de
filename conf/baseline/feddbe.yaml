name: feddbe
_target_: fednas.learners.feddbe.FedDbe
pull: 50.0 # κ, towards the agreed mean
mean_rate: 1.0 # μ, the share of a batch in the running mean
