name: fedbn
_target_: fednas.learners.named.FedBN
