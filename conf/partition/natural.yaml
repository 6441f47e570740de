name: natural
_target_: fednas.data.natural.Natural
clients: null # null is as many as the data has
