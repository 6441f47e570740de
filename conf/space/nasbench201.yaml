name: nasbench201
_target_: fednas.spaces.nasbench201.NasBench201
