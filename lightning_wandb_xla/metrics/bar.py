"""The values that one core's progress bar has yet to show."""

from typing import Any

from lightning_wandb_xla.metrics.numbers import Numbers

#: More steps than a host gets ahead of its device.
_MOST_WAITING = 64


class Bar:
    def __init__(self) -> None:
        self._waiting: list[Numbers] = []

    def add(self, numbers: Numbers, is_shown: bool) -> None:
        """Queue a step's values. A core that shows no bar reads only as the epoch ends, and keeps each key's last."""
        if not is_shown or len(self._waiting) >= _MOST_WAITING:
            self._waiting = [one for one in self._waiting if not one.keys <= numbers.keys]
        self._waiting.append(numbers)

    def arrived(self) -> dict[str, Any]:
        """Return what has been read since the last call. It does nothing on the device."""
        values: dict[str, Any] = {}
        while self._waiting and self._waiting[0].has_arrived():
            values.update(self._waiting.pop(0).get() or {})
        return values

    def last(self) -> dict[str, Any]:
        """Return each key's last value. Every core has to call it, since that may still be pending."""
        values: dict[str, Any] = {}
        while self._waiting:
            if not (numbers := self._waiting.pop()).keys <= values.keys():
                values = {**(numbers.get() or {}), **values}
        return values
