"""The public face: which state goes with which folder, and who may write it."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxopt_pd import _arrays
from jaxopt_pd._ids import packing
from jaxopt_pd._optim import freezing
from jaxopt_pd._store import processes, snapshot
from jaxopt_pd._store import records as recs
from jaxopt_pd._store.database import Database, Header
from jaxopt_pd._store.records import HELD
from jaxopt_pd._store.run import Run, Traffic
from jaxopt_pd._training import backing, keyed
from jaxopt_pd._training.state import TrainState

Pass = Mapping[str, ArrayLike | Sequence[ArrayLike]]


class RowStore:
    """Keeps the rows of a `TrainState` on disk, so that its tables are only a cache.

    It needs the extra `[store]`, on Linux or macOS. Use it in a `with` block, or call
    `close`. The first `fetch`, `commit` or `restore` makes it the folder's one writer.

    Once a state has come from `fetch` or `restore`, its `evict`, `shrink` and
    `take_changes` cover the stored ids too. Each costs a pass over the store, and only
    the state that it returns goes with the store from then on. `find`, `vocabularies`
    and the params show the resident ids alone. Such a state has one more leaf, so
    compile a step ahead of time only after the first of those calls.

    With several processes, each has a store in a folder of its own, and all make each
    call but `read`.

    Args:
        folder: On a local disk. It is a store, or is empty or new. It holds up to
            2 TiB, on a disk with room for four times its rows.

    Attributes:
        last_fetch: The distinct ids of the last `fetch` that were `resident`, were
            `read`, were `new` or were `written` out, and its `hit_rate`.

    Examples:
        >>> import tempfile
        >>> keyed = jpd.Keyed("item", jax.nn.initializers.ones)
        >>> state = jpd.TrainState.create(jnp.zeros(3), jpd.sparse_sgd(), keyed=keyed)
        >>> with tempfile.TemporaryDirectory() as folder, jpd.RowStore(folder) as store:
        ...     for ids in ([1, 2], [3, 4]):
        ...         packed = {"item": jpd.pack_ids(ids)}
        ...         rows, state = store.fetch(state, packed).assign(packed)
        ...         state = state.apply_gradients(jpd.SparseRows([], [], 3))
        ...     store.commit(state)
        ...     store.read("item", jpd.pack_ids([1, 4, 5]))[0].tolist()
        [True, True, False]
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._database = Database(folder)
        self._run: Run | None = None
        self._is_closed = False
        self.last_fetch = Traffic()
        self._header()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RowStore({str(self._database.folder)!r})"

    def close(self) -> None:
        """Lets another writer in. What was not committed is dropped."""
        self._end_run()
        self._database.close()
        self._is_closed = True

    def fetch(self, state: TrainState, packed: Pass) -> TrainState:
        """The state with the stored ids among `packed` resident, and room for the rest.

        The longest idle ids leave for the store, and a later call may send away those
        that an earlier one brought. Ids of batches that await a step stay, but rows
        that `sample` drew for such a batch may change hands. To work in place, this
        uses up `state`, as a step that donates it does.

        Args:
            state: A new one, or the latest that goes with this store.
            packed: By the name of their vocabulary, all ids of the coming steps, from
                `pack_ids`: an array of any shape, or a list of them. Several processes
                may each give their own.

        Raises:
            ValueError: If the ids do not fit, or a step has assigned one that had not
                been fetched. The state and the store are then as they were.
        """
        run = self._run_of(state, "fetch")
        state, self.last_fetch = run.fetch(state, _distinct(state, packed))
        return state

    def prefetch(self, state: TrainState, packed: Pass) -> None:
        """Starts to read the rows for the next `fetch`, in a thread, while steps run.

        It takes the arguments of `fetch`, and changes no result.
        """
        self._run_of(state, "prefetch").prefetch(state, _distinct(state, packed))

    def commit(self, state: TrainState) -> None:
        """Stores the rows that changed and the rest of the state, in one transaction.

        Raises:
            ValueError: If a step has assigned a stored id that had not been fetched.
            OSError: If the disk is full. Make room, and call it again.
        """
        self._run_of(state, "commit").commit(state)

    def restore(self, state: TrainState) -> TrainState:
        """The run as of the last commit, however its process ended.

        The optimizer, the initializers, the devices and the lengths of the tables are
        those of `state`, which may be used up. All numbers are the stored ones,
        `min_count` too. If the lengths and the number of devices are as they were, so
        are the resident ids. Otherwise none is resident, and the counts toward
        `min_count` start again. Several processes need the mesh that they had.

        Raises:
            FileNotFoundError: If nothing has been committed.
            ValueError: If the leaves are not those of this model and optimizer.
                Optimizers whose states have the same names and shapes pass as one.
        """
        self._become_writer(state, "restore")
        state = snapshot.zeros_like(state)
        caches, header = snapshot.caches_of(state), self._header()
        commits = header["commit"] if header else 0
        if not (newest := processes.largest(commits)):
            raise self._no_commit()
        with processes.together():
            if header:
                snapshot.check(header, state, caches)
        self._end_run(keep_pending=commits < newest)
        with processes.together():
            if commits < newest:  # The run ended between two processes' commits.
                with self._database.pending() as view:
                    header = view.header()
                if not header or header["commit"] != newest:
                    raise ValueError(
                        f"{self} is at commit {commits}, and another process's store at"
                        f" {newest}. Give each process the folder that it had."
                    )
                snapshot.check(header, state, caches)
                self._database.commit_pending()
        run = Run(self._database, caches, newest)
        with self._database.committed() as view:
            assert view
            state = run.restore(view, state)
        self._run = run
        return state

    def read(
        self, name: str, packed: ArrayLike
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The weights of some ids as of the last commit, also while a writer trains.

        The store of one process among several has only the ids of its own devices.

        Args:
            name: Of a vocabulary.
            packed: From `pack_ids`, of any shape.

        Returns:
            `(found, rows)` in NumPy. `found` has a boolean for each id. `rows` has the
            rows of each leaf under its path, as a delta does, and zeros where no id was
            found. All are from one commit.

        Raises:
            FileNotFoundError: If nothing has been committed.
        """
        self._refuse_if_closed()
        ids = packing.unpack_ids(packed)
        rising, places = np.unique(ids, return_inverse=True)
        with self._database.committed() as view:
            if not view or not (header := view.header()):
                raise self._no_commit()
            layout = snapshot.layout_in(header, name)
            records = view.get(layout, rising)
        places = places.reshape(ids.shape)
        weights = {column: x[places] for column, x in layout.weights(records).items()}
        return recs.has(records, HELD)[places], weights

    def _header(self) -> Header | None:
        with self._database.committed() as view:
            return view and view.header()

    def _no_commit(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self} holds no commit. Pass the folder in which a run has called commit."
        )

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ValueError(f"{self} is closed. Open it again, and call restore.")

    def _become_writer(self, state: TrainState, method: str) -> None:
        self._refuse_if_closed()
        if not isinstance(state, TrainState):
            raise TypeError(f"state must be a TrainState, got {type(state).__name__}.")
        state._refuse_tracers(method)
        state._refuse_stack()
        if state._is_private():
            raise ValueError(
                "A RowStore is refused with a private optimizer, whose noise must reach"
                " every row. Keep its tables resident."
            )
        if state._ticket is None:
            _refuse_frozen_rows(state)
        with processes.together():
            self._database.lock()

    def _run_of(self, state: TrainState, method: str) -> Run:
        self._become_writer(state, method)
        run = self._run
        if state._ticket is not None and run and backing.of(state._ticket) is run:
            return run
        caches, header = snapshot.caches_of(state), self._header()
        with processes.together():
            if header:
                snapshot.check(header, state, caches)
            if state._ticket is not None or (run.ticket if run else header):
                raise ValueError(
                    f"state must be the latest that {self} has returned, got another."
                    " Call state = store.restore(state) to go"
                    " on from the last commit, or give a new run a folder of its own."
                )
        self._end_run()
        run = Run(self._database, caches, header["commit"] if header else 0)
        self._run = run
        run.start_from(state)
        return run

    def _end_run(self, keep_pending: bool = False) -> None:
        if self._run:
            self._run.close()
            if not (keep_pending or self._run.others_may_be_ahead):
                self._database.discard_pending()
        self._run = None


def _batches(packed: object) -> Sequence[object]:
    return packed if isinstance(packed, list | tuple) else [packed]


def _distinct(state: TrainState, packed: Pass) -> dict[str, np.ndarray]:
    """By name, the ids that any process has given, in rising order."""
    keyed.check_names("packed", packed, state.vocabularies)
    each = {}
    for name in sorted(packed):
        batches = map(packing.checked, _batches(packed[name]))
        ids = [packing.unpack_ids(_arrays.on_host(x)).ravel() for x in batches]
        each[name] = recs.distinct(np.concatenate([*ids, [recs.NO_ID]]))
        if jax.process_count() > 1:
            each[name] = recs.distinct(processes.gathered(each[name]))
    return each


def _refuse_frozen_rows(state: TrainState) -> None:
    def check(params: object) -> None:
        first = state.tx.init(params)  # pyright: ignore[reportArgumentType]
        for table in (x for _, tables in state._keyed for x in tables):
            if freezing.frozen_rows(first, table.path):
                raise ValueError(
                    f"A RowStore is refused with freeze_rows on {table.column}, since"
                    " its masks name rows, and a store gives rows to other ids. Put the"
                    " frozen ids in a table of their own."
                )

    jax.eval_shape(check, state.params)
