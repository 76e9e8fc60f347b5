"""`ruda-np doctor`"""

import typer


def command() -> None:
    """Check this installation, and say how to mend what is wrong.

    It shows the backends, threads, BLAS, MPI, GPUs and extras, and compares a training step on each
    backend with the float64 reference. Under mpirun it also checks the collectives and a sharded
    step. The exit status is 1 if anything is broken.
    """
    from ruda_np.cli._doctor import examine

    raise typer.Exit(0 if examine() else 1)
