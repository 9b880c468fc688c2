"""Recipes, converted layers, conversion and the command line."""
