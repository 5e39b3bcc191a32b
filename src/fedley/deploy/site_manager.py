"""Which node is which site, and asking sites things without depending on any one of them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from pydantic import ValidationError

from fedley.core.errors import FedleyError, Refused, RunFailed, first_line, some_of
from fedley.core.text import counted, format_bytes
from fedley.core.version import VERSION
from fedley.deploy.messages import CHANGED, Description
from fedley.deploy.options import ServerOptions
from fedley.deploy.wire import pack, unpack

Given = TypeVar("Given")
Read = TypeVar("Read")

#: How often the server waits out its timeout for too few sites before it stops.
ATTEMPTS = 3
_LONGEST_CAUSE = 500
_ABSENT = "It is not connected."


class Link(Protocol):
    """The server's end of the network."""

    def nodes(self) -> set[int]:
        """The nodes that are connected. A node that restarts may come back under another number."""

    def send(self, node: int, payload: bytes, lifetime: float) -> str:
        """Send a request, which expires after `lifetime` seconds, and return a ticket for the reply."""

    def collect(self, tickets: Collection[str]) -> Iterable[tuple[str, bytes | str]]:
        """Each ticket whose reply has come, with that reply, or with the reason why there will be none."""

    def pause(self) -> None:
        """Wait a moment before looking again."""

    def now(self) -> float:
        """The time in seconds."""


class SiteManager:
    """A site is known by its name and its data's digest, whichever node it runs on."""

    def __init__(self, link: Link, options: ServerOptions, warn: Callable[[str], None]) -> None:
        self._link, self._options, self._warn = link, options, warn
        self.fewest = min(options.min_replies, options.sites)
        #: The sites that have described themselves, and have not been turned away.
        self.described: dict[str, Description] = {}
        #: By name, the digests of the run's members.
        self.members: dict[str, str] = {}
        #: By name, why a site takes no part.
        self.turned_away: dict[str, str] = {}
        #: By name, how long a site's last reply took.
        self.seconds: dict[str, float] = {}
        self._node_of: dict[str, int] = {}
        #: When each node was last asked to describe itself, and the nodes that have yet to, by ticket.
        self._greeted: dict[int, float] = {}
        self._greetings: dict[str, int] = {}

    def gather(self) -> None:
        """Wait until all sites are heard from, or until the timeout if enough are."""
        for _ in range(ATTEMPTS):
            deadline = self._link.now() + self._options.timeout
            while self.poll() < (len(self.members) or self._options.sites) and self._link.now() < deadline:
                self._link.pause()
            if len(self._node_of) >= self.fewest:
                return
        # Where enough nodes answered, waiting would not have helped.
        kind = Refused if self.poll() >= self.fewest else RunFailed
        raise kind(self._too_few(len(self._node_of), "could take part", self.turned_away))

    def poll(self) -> int:
        """Take note of nodes that have come or gone. Returns how many connected nodes have said who they are."""
        link, timeout, nodes = self._link, self._options.timeout, self._link.nodes()
        self._node_of = {name: node for name, node in self._node_of.items() if node in nodes}
        # A node that was turned away is asked again, since its data may have been corrected.
        self._greeted = {node: at for node, at in self._greeted.items() if node in nodes and link.now() < at + timeout}
        self._greetings = {ticket: node for ticket, node in self._greetings.items() if node in self._greeted}
        for node in nodes - self._greeted.keys() - set(self._node_of.values()):
            self._greeted[node] = link.now()
            self._greetings[link.send(node, pack({"step": "describe"}), timeout)] = node
        for ticket, reply in link.collect(list(self._greetings)):
            self._greet(self._greetings.pop(ticket), reply)
        return len({*self._greeted, *self._node_of.values()} - set(self._greetings.values()))

    def keeping(self, sites: Mapping[str, Given], check: Callable[[str, Given], Read]) -> dict[str, Read]:
        """By site, what `check` returns. A site that it refuses is turned away, and enough must remain to begin."""
        kept = {}
        for name, given in sites.items():
            try:
                kept[name] = check(name, given)
            except (ValueError, TypeError, AttributeError) as error:
                self.turn_away(name, _cause(error))
        if len(kept) < self.fewest:
            causes = " ".join(f"{name}: {cause}" for name, cause in sorted(self.turned_away.items())[:5])
            raise Refused(f"Too few sites fit together ({len(kept)}), as min-replies is {self.fewest}. {causes}")
        return kept

    def ask_or_turn_away(
        self, requests: Mapping[str, dict[str, Any]], read: Callable[[str, dict[str, Any]], Read]
    ) -> dict[str, Read]:
        """The good replies, in the order of the requests. A site that gives none takes no part."""
        found, causes = self.exchange(requests, read)
        for name, cause in causes.items():
            self.turn_away(name, cause)
        return {name: found[name] for name in requests if name in found}

    def is_connected(self, name: str) -> bool:
        return name in self._node_of

    def not_worth_asking(self, names: Collection[str]) -> dict[str, str]:
        """By site, why it is absent, if an exchange would not wait for it either."""
        self.poll()
        absent = {name: self.turned_away.get(name, _ABSENT) for name in names if name not in self._node_of}
        return {} if self._greetings or len(names) - len(absent) < self.fewest else absent

    def turn_away(self, name: str, cause: str) -> None:
        self.described.pop(name, None)
        if (node := self._node_of.pop(name, None)) is not None:
            self._greeted[node] = self._link.now()
        self._note_cause(name, cause)

    def exchange(
        self, requests: Mapping[str, dict[str, Any]], read: Callable[[str, dict[str, Any]], Read]
    ) -> tuple[dict[str, Read], dict[str, str]]:
        """By site, what `read` makes of each good reply, and why each of the others is missing.

        If only some of the members are asked, too few may answer, so long as enough are connected.
        """
        found: dict[str, Read] = {}
        fewest = self.fewest

        def is_enough() -> bool:
            others_remain = len(requests) < len(self.members) and len(self.members.keys() & self._node_of) >= fewest
            return len(found) >= min(fewest, len(requests)) or others_remain

        for _ in range(ATTEMPTS):
            missing = {name: request for name, request in requests.items() if name not in found}
            causes = self._attempt(missing, read, found, is_enough)
            if is_enough():
                return found, causes
        raise RunFailed(self._too_few(len(found), "answered", causes))

    def _attempt(
        self,
        waiting: dict[str, dict[str, Any]],
        read: Callable[[str, dict[str, Any]], Read],
        found: dict[str, Read],
        is_enough: Callable[[], bool],
    ) -> dict[str, str]:
        link, timeout = self._link, self._options.timeout
        deadline, causes = link.now() + timeout, dict[str, str]()
        #: By site: the node that was asked, the ticket, and when.
        sent: dict[str, tuple[int, str, float]] = {}
        while waiting and link.now() < deadline:
            self.poll()
            # A site whose node has gone is asked again when it comes back.
            sent = {name: each for name, each in sent.items() if each[0] == self._node_of.get(name)}
            for name in sorted(waiting.keys() & self._node_of.keys() - sent.keys()):
                node, now = self._node_of[name], link.now()
                sent[name] = node, link.send(node, pack(waiting[name]), max(1.0, deadline - now)), now
            name_of = {ticket: name for name, (_, ticket, _) in sent.items() if name in waiting}
            for ticket, reply in link.collect(list(name_of)):
                del waiting[name := name_of[ticket]]
                self.seconds[name] = link.now() - sent[name][2]
                try:
                    found[name] = read(name, self._opened(reply))
                except Exception as error:  # whatever a site sends must not end the run
                    causes[name] = _cause(error)
            may_come = bool(waiting.keys() & self._node_of or self._greetings)
            if not waiting or (not may_come and is_enough()):
                break
            link.pause()
        slow = f"It did not answer within {timeout:g} seconds."
        absent = {name: slow if name in self._node_of else _ABSENT for name in waiting}
        return causes | absent | {name: self.turned_away[name] for name in waiting.keys() & self.turned_away}

    def _greet(self, node: int, reply: bytes | str) -> None:
        name = f"node {node}"
        try:
            document = self._opened(reply, may_refuse=True)
            name = str(document.get("name", name))[:200]
            if "refused" in document:
                raise Refused(document["refused"])
            if (version := document.get("version")) != VERSION:
                raise Refused(f"It runs Fedley {version}, and the server {VERSION}. Install the same version.")
            description = Description.model_validate(document)
            if name in self._node_of and description.digest != self.described[name].digest:
                raise Refused("A connected site with other data has this name. Give it another in its node config.")
            if self.members.get(name, "") not in ("", description.digest):
                raise Refused(CHANGED)
        except Exception as error:
            self._note_cause(f"{name} (node {node})" if name in self._node_of else name, _cause(error))
        else:
            self.described[name], self._node_of[name] = description, node
            self.seconds[name] = self._link.now() - self._greeted[node]
            if name in self.members:
                self.turned_away.pop(name, None)

    def _opened(self, reply: bytes | str, may_refuse: bool = False) -> dict[str, Any]:
        if isinstance(reply, str):
            raise Refused(f"Its node failed: {reply}")
        if len(reply) > (most := round(self._options.max_reply_mb * 1e6)):
            raise Refused(f"Its reply has {format_bytes(len(reply))}, and max-reply-mb allows {format_bytes(most)}.")
        document = unpack(reply)
        if "refused" in document and not may_refuse:
            raise Refused(document["refused"])
        return document

    def _note_cause(self, name: str, cause: str) -> None:
        if self.turned_away.get(name) != cause:
            self._warn(f"{name} takes no part. {cause}")
        self.turned_away[name] = cause

    def _too_few(self, count: int, did: str, causes: Mapping[str, str]) -> str:
        named = some_of(f"{name}: {cause}" for name, cause in sorted(causes.items()))
        return (
            f"{counted(count, 'site')} {did} in {ATTEMPTS} tries, and min-replies is {self.fewest}. {named} "
            "The same command resumes the run once more sites are ready."
        )


def _cause(error: Exception) -> str:
    if isinstance(error, FedleyError):
        return str(error)[:_LONGEST_CAUSE]
    words = f"{type(error).__name__}: {first_line(error)}"
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        words = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
    return f"Its reply is not valid ({words[:_LONGEST_CAUSE]})."
