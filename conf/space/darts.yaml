name: darts
_target_: fednas.spaces.darts.Darts
