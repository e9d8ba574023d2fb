"""How a run tells whoever is watching how far it has come."""


class Progress:
    """Stays silent. Subclass it to listen; it is called on the thread that started the run."""

    def stage(self, name: str, total: int | None = None) -> None:
        """A stage of about `total` rows begins, and ends the one before."""

    def advance(self, rows: int) -> None:
        """More rows of the stage are done."""
