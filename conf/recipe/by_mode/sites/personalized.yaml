# @package _global_
keep_better: true
