"""What exists only because Bluefog's programs use it, built on top of our own interface.

Programs reach it through Bluefog's import paths: `bluefog.torch`, `bluefog.common` and the like.
"""
