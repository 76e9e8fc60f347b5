"""`python -m ruda_np` is the `ruda-np` command."""

from ruda_np.cli import main

if __name__ == "__main__":
    main()
