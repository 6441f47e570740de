# @package _global_
defaults:
  - /recipe/gld23k/global@_global_
