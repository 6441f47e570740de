name: supernet
_target_: fednas.models.architecture.SearchNetwork
