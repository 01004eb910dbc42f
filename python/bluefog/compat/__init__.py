"""Functions and old spellings that exist only so that programs written for Bluefog keep working.

Programs reach it through Bluefog's import paths: `bluefog.torch`, `bluefog.common` and the like.
"""
