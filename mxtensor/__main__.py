"""`python -m mxtensor`."""

from mxtensor.training.cli.main import main

if __name__ == "__main__":
    main()
