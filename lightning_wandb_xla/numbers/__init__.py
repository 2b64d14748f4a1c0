"""Puts right the values and steps that Lightning gets wrong, and names those whose right value we cannot know.

A correction acts only in a Trainer that has our logger, and only where it finds the fault. So it stops by itself once
upstream has mended that.
"""
