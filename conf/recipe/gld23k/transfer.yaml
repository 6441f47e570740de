# @package _global_
defaults:
  - /recipe/gld23k/personalized@_global_
