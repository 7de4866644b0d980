"""A request that is sent twice with one key takes effect once. A refusal doesn't use the key up."""

from dataclasses import dataclass

from intarsia import files
from intarsia.control.refusals import RefusalError
from intarsia.control.state.store import Store


@dataclass(frozen=True)
class Key:
    principal: str
    text: str | None
    request: object

    def recall(self, store: Store) -> str | None:
        """The lease or run that it made before."""
        query = "SELECT digest, made FROM keys WHERE principal = ? AND key = ?"
        if not self.text or not (row := store.execute(query, (self.principal, self.text)).fetchone()):
            return None
        if row[0] != files.digest(self.request):
            raise RefusalError("IDEMPOTENCY_CONFLICT", f"The key {self.text!r} was used for another request.")
        return row[1]

    def remember(self, store: Store, made: str) -> None:
        if self.text:
            row = self.principal, self.text, files.digest(self.request), made
            store.execute("INSERT INTO keys VALUES (?, ?, ?, ?)", row)

    def forget(self, store: Store, made: str) -> None:
        query = "DELETE FROM keys WHERE principal = ? AND key = ? AND made = ?"
        store.execute(query, (self.principal, self.text, made))
