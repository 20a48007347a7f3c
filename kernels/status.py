"""The numbers by which a running program says which of its checks has failed."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class StatusTable:
    """Gives each check's message a status. Statuses count from 1, because 0 means that no check failed."""

    messages: list[str] = field(default_factory=list)

    def status_of(self, message: str) -> int:
        """The status that reports `message`, which is added to the table if it is new."""
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message) + 1

    def message_of(self, status: int) -> str:
        return self.messages[status - 1]
