# @package _global_
defaults:
  - /recipe/folder/global@_global_
