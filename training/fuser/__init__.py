"""The op fuser. Its public names are in `mxtensor.ops`."""
