"""The control messages between ranks, and the state of each peer that follows from them.

A sync generation is a period in which all ranks run the same collectives. It ends when the data does, and the parts
that were sent during it and never used are then discarded. An iterator's epoch counts only the initializations that
follow a use of the iterator by a collective.
"""

import collections
import math
import time
from typing import Counter, Dict, List, Optional, Sequence

from mx_rec.distributed.mpi.engine import ControlMessage, ProgressEngine

# The message types.
_STATUS = 0
_SHUTDOWN = 1
_HEARTBEAT = 2
_LAST_STEP = 3


class Peer:
    """The last known state of another rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.sync_generation = 0
        self.missed_heartbeat_count = 0
        self.part_count = 0
        self.last_part_time = 0.0  # when Python first saw its latest part
        self.exhausted_iterators: Sequence[str] = ()
        self.iterator_epochs: Dict[str, int] = {}
        self.shutdown_reason: Optional[str] = None  # set once it runs no more collectives


def format_ranks(peers: Sequence[Peer]) -> str:
    """Returns a phrase such as "rank 1" or "ranks 1, 2"."""
    return ("rank " if len(peers) == 1 else "ranks ") + ", ".join(str(peer.rank) for peer in peers)


class PeerSet:
    """All other ranks. Only the progress thread may call its methods."""

    def __init__(self, engine: ProgressEngine, rank: int, rank_count: int) -> None:
        self._engine = engine
        self._peers_by_rank = {peer_rank: Peer(peer_rank) for peer_rank in range(rank_count) if peer_rank != rank}
        self._is_sending = True
        self.peers = list(self._peers_by_rank.values())
        self.iterator_epochs: Counter[str] = collections.Counter()  # of this rank
        self.proposed_last_step = math.inf  # the earliest after which a peer has asked to stop training

    @property
    def sync_generation(self) -> int:
        """The sync generation of this rank."""
        return int(self._engine.state.sync_generation)

    def start_next_generation(self) -> None:
        """Ends this rank's sync generation, whose parts the loop then discards."""
        self._engine.state.sync_generation += 1

    def process_messages(self) -> None:
        """Applies what the last run of the loop has received."""
        for rank, (message_type, *fields) in self._engine.read_control_messages():
            peer = self._peers_by_rank[rank]
            peer.missed_heartbeat_count = 0
            if message_type == _STATUS:
                peer.sync_generation, peer.exhausted_iterators, peer.iterator_epochs = fields
            elif message_type == _LAST_STEP:
                self.proposed_last_step = min(self.proposed_last_step, fields[0])
            elif message_type == _SHUTDOWN:
                peer.shutdown_reason = fields[0]
        now = time.monotonic()
        for peer in self.peers:
            part_count = self._engine.peers[peer.rank].part_count
            if part_count != peer.part_count:
                peer.part_count = part_count
                peer.last_part_time = now
                peer.missed_heartbeat_count = 0

    def _send_message(self, peers: Sequence[Peer], message: ControlMessage, is_last: bool = False) -> None:
        for peer in peers if self._is_sending else ():
            self._engine.send_control_message(peer.rank, message, is_last)

    def send_status(self, exhausted_iterators: Sequence[str]) -> None:
        self._send_message(self.peers, (_STATUS, self.sync_generation, exhausted_iterators, dict(self.iterator_epochs)))

    def send_heartbeat(self, rank: int) -> None:
        self._send_message([self._peers_by_rank[rank]], (_HEARTBEAT,))

    def send_last_step(self, step: int) -> None:
        self._send_message(self.peers, (_LAST_STEP, step))

    def send_shutdown(self, reason: str) -> None:
        self._send_message(self.peers, (_SHUTDOWN, reason), is_last=True)
        self._is_sending = False

    def get_exhausted_iterators(self, peer: Peer) -> List[str]:
        """Returns the names of the iterators at whose end `peer` waits, in this rank's generation and epochs."""
        if peer.sync_generation != self.sync_generation:
            return []
        return [
            name for name in peer.exhausted_iterators if peer.iterator_epochs.get(name, 0) >= self.iterator_epochs[name]
        ]
