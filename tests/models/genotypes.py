from fednas.spaces.genotype import Genotype

# Every operation at stride 1, and every one at stride 2.
_CELL = [
    *[("sep_conv_3x3", 0), ("max_pool_3x3", 1)],
    *[("dil_conv_5x5", 0), ("skip_connect", 1)],
    *[("avg_pool_3x3", 0), ("sep_conv_5x5", 1)],
    *[("dil_conv_3x3", 1), ("max_pool_3x3", 2)],
]
EVERY_OPERATION = Genotype(_CELL, _CELL)
