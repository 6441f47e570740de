name: feddbe
_target_: fednas.learners.feddbe.FedDbe
pull: 50.0 # κ: how strongly a client's mean feature is pulled towards that of all clients
mean_rate: 1.0 # μ: each batch's share in the client's running mean feature
