name: natural
_target_: fednas.data.natural.Natural
clients: null # as many as the data has
