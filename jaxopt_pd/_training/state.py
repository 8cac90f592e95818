"""The public face: params, optimizer state and vocabularies as one pytree."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _kernels, _random, _trees, _xla
from jaxopt_pd._ctr import lifecycle
from jaxopt_pd._ctr.optimizer import CtrState
from jaxopt_pd._ids import sharded, vocabulary
from jaxopt_pd._ids.sharded import AnyVocabulary, ShardedVocabulary
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._optim import layout, resetting
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._training import (
    admission,
    backing,
    changes,
    checkpoints,
    creation,
    eviction,
    moving,
    restoring,
    shrinking,
)
from jaxopt_pd._training import keyed as keying
from jaxopt_pd._training.changes import Changes
from jaxopt_pd._training.eviction import Backlog
from jaxopt_pd._training.keyed import Table
from jaxopt_pd.privacy._budget import PlannedState
from jaxopt_pd.privacy._counter import PrivateState

if TYPE_CHECKING:
    import pyarrow as pa

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """Params, optimizer state and vocabularies, for tables keyed by raw ids.

    Make one with `create`. It is a pytree, and its methods return a new one. In a
    jitted step that donates it, `assign` and `apply_gradients` cost the batch.

    Attributes:
        params: The model's. The last row of a keyed leaf belongs to no id: it is the
            "unknown" row, which `table[rows]` and Flax's `Embed` read for -1.
        opt_state: The optimizer's state.
        step: The calls of `apply_gradients` so far.
        vocabularies: A `Vocabulary` by name. Their `idle` counts steps. For tables
            that are sharded it is sharded too, and offers `ids`, `size`, `refused`,
            `idle`, `is_held`, `find` and `sample`.
        tx: The optimizer.

    Examples:
        >>> keyed = {"item": jpd.Keyed("item", jax.nn.initializers.ones)}
        >>> params = {"item": jnp.zeros((1000, 2))}
        >>> state = jpd.TrainState.create(params, jpd.sparse_sgd(0.25), keyed=keyed)
        >>> rows, state = state.assign({"item": jpd.pack_ids([2**40])})
        >>> loss = lambda params: params["item"][rows["item"]].sum()
        >>> state = state.apply_gradients(jpd.grad(loss)(state.params))
        >>> state.take_changes()[0]["item"].to_pylist()
        [{'id': 1099511627776, 'removed': False, 'item': [0.75, 0.75]}]
    """

    params: Any
    opt_state: Any
    step: jax.Array
    vocabularies: dict[str, AnyVocabulary]
    _key: jax.Array
    _changes: dict[str, Changes]
    _backlogs: dict[str, Backlog]
    tx: optax.GradientTransformation = dataclasses.field(metadata=_STATIC)
    _keyed: tuple[tuple[str, tuple[Table, ...]], ...] = dataclasses.field(
        metadata=_STATIC
    )
    _ticket: jax.Array | None = None  # if a RowStore has the rest of its rows

    @classmethod
    def create(
        cls,
        params: optax.Params,
        tx: optax.GradientTransformation,
        *,
        keyed: object = None,
        key: chex.PRNGKey | None = None,
        min_count: int | Mapping[str, int] = 1,
        vocabularies: Mapping[str, AnyVocabulary] | None = None,
        opt_state: optax.OptState | None = None,
    ) -> "TrainState":
        """A state at step 0.

        Args:
            params: Any pytree of arrays.
            tx: Any optimizer whose state for a keyed leaf is laid out by its rows.
            keyed: A part of the tree of params, with a `Keyed` for each leaf, or each
                `FeatureTable`, whose rows belong to raw ids.
            key: With a leaf's path and an id, it decides that id's first row. By
                default `jax.random.key(0)`.
            min_count: As for `Vocabulary.empty`: one number, or a dict by name.
            vocabularies: By name, those that are not to start empty, such as from
                `paddle.load_table` or a plan's `select_ids`. Their ids keep the rows
                that they have in `params`.
            opt_state: By default `tx.init(params)`. It may also be the state of the one
                `ctr_optimizer` in `tx`, as `paddle.load_table` gives it.

        Notes:
            The vocabulary of sharded tables is sharded too, unless they are not all
            sharded alike, or you pass a whole one in `vocabularies`. A vocabulary that
            `assign` has built from private data voids the guarantee of a private
            optimizer, and cannot be told from a public one.
        """
        if not isinstance(tx, optax.GradientTransformation):
            raise TypeError(
                f"tx must be an optax.GradientTransformation, got {tx!r}. Call the"
                " function that makes it, as in jaxopt_pd.adam(1e-3)."
            )
        params = jax.tree.map(creation.as_array, params)
        tables = keying.tables_by_name(keyed, params)
        counts = keying.by_name("min_count", min_count, tables)
        keying.check_names("vocabularies", vocabularies or {}, tables)
        each = {
            name: creation.first_vocabulary(
                name,
                [x.of(params) for x in own],
                counts.get(name, 1),
                vocabularies or {},
            )
            for name, own in tables.items()
        }
        opt_state = (
            tx.init(params)
            if opt_state is None
            else creation.adopted(opt_state, tx, params)
        )
        return cls(
            params,
            jax.tree.map(creation.as_array, opt_state),
            jnp.zeros((), jnp.int32),
            jax.tree.map(creation.as_array, each),
            _random.key_data(jax.random.key(0) if key is None else key),
            {name: Changes.before_any_export(x) for name, x in each.items()},
            {name: Backlog.empty() for name in each},
            tx,
            tuple(tables.items()),
        )

    @property
    def refused(self) -> dict[str, int]:
        """By name, how often an id found no free row since that vocabulary last grew.

        Such an id gets the row -1. Read this outside `jit`, and then `grow` or `evict`.
        """
        return {name: int(np.max(x.refused)) for name, x in self.vocabularies.items()}

    def assign(
        self,
        packed: Mapping[str, ArrayLike],
        *,
        axis_name: Hashable | None = None,
        local_axes: Hashable | None = None,
    ) -> "tuple[dict[str, jax.Array], TrainState]":
        """The rows of some ids, after making a row for each that is admitted.

        A new row has fresh optimizer state, and weights that depend only on the key,
        the leaf and the id. Read the rows from the `params` of the state that this
        returns. Call it once for each batch. A loop that prefetches may do so up to 16
        steps before it trains on that batch.

        Args:
            packed: From `pack_ids`, of any shape, by the name of their vocabulary.
            axis_name: As for `Vocabulary.assign`.
            local_axes: As for `Vocabulary.assign`.

        Returns:
            `(rows, state)`, with the rows by name. A row is -1 for padding, an id not
            yet admitted, and one that finds no room.

        Notes:
            JAX copies the tables if the state is not donated, and the vocabulary if a
            step also calls `find` on the state from before this call.
        """
        keying.check_names("packed", packed, self.vocabularies)
        if self._is_private():
            raise ValueError(
                "assign is refused with a private optimizer, since a vocabulary shows"
                " which ids were in the data. Give TrainState.create one from the"
                " plan's select_ids, or of public ids, in vocabularies=, and call find."
            )
        rows, state = {}, self
        for name, ids in packed.items():
            before = state.vocabularies[name]
            rows[name], vocab = sharded.assign(
                before, ids, axis_name=axis_name, local_axes=local_axes
            )
            params, opt_state, written = admission.with_new_rows(
                self.tx.init,
                dict(self._keyed)[name],
                self._key,
                vocab,
                sharded.parts_of(before).size,
                (state.params, state.opt_state, state._changes[name]),
            )
            state = dataclasses.replace(state, params=params, opt_state=opt_state)
            state = state._with(
                name, vocab, written, state._backlogs[name].after_assign()
            )
        return rows, state

    def find(self, packed: Mapping[str, ArrayLike]) -> dict[str, jax.Array]:
        """By name, the rows of some ids, or -1. It admits nothing."""
        keying.check_names("packed", packed, self.vocabularies)
        return {name: self.vocabularies[name].find(ids) for name, ids in packed.items()}

    def apply_gradients(self, grads: optax.Updates, **extra: Any) -> "TrainState":
        """`tx.update(grads, ..., **extra)`, and then `optax.apply_updates`."""
        if draws_by_id := self._holds(CtrState):
            extra["packed_ids"] = {
                _trees.name_of(table.path): self.vocabularies[name].ids
                for name, tables in self._keyed
                for table in tables
            }
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params, **extra)
        state = dataclasses.replace(
            self,
            params=optax.apply_updates(self.params, updates),
            opt_state=opt_state,
            step=optax.safe_increment(self.step),
        )
        steps = jax.tree.leaves(updates, is_guarded)
        for name, tables in self._keyed:
            vocab, written = self.vocabularies[name], self._changes[name]
            for table in tables:
                update = steps[table.position]
                if self._ticket is not None and not is_guarded(update):
                    raise ValueError(
                        f"With a RowStore the update of {table.column} must be sparse,"
                        " got a dense one, which would miss the stored rows. Use"
                        " jaxopt_pd.grad, and name the table in its tables=, even if"
                        " this step does not read it."
                    )
                written = written.after_update(update, sharded.route_of(vocab))
            size, calls = sharded.parts_of(vocab).size, sharded.parts_of(vocab).calls
            if draws_by_id:  # The next assign must not write ids that are still read.
                first = jnp.zeros(1, jnp.int32)
                rows = (_kernels.gather(x.of(state.params), first) for x in tables)
                size = _xla.depend_on(_xla.token_of(0.0, *rows), size)
            vocab = sharded.replace(vocab, size=size, calls=calls + 1)
            state = state._with(name, vocab, written, self._backlogs[name].after_step())
        return state

    def evict(
        self,
        *,
        max_idle: int | Mapping[str, int] | None = None,
        keep: int | Mapping[str, int] | None = None,
    ) -> "TrainState":
        """Forgets ids. It costs a pass over the vocabularies, and touches no table.

        An id that returns starts afresh. If you have assigned batches ahead of their
        steps, the freed rows go to no other id until those steps are done.

        Args:
            max_idle: Forgets the ids that `assign` has not seen in so many steps. One
                number, or a dict by name.
            keep: Then forgets the longest idle until so many are left. Likewise.
        """
        if max_idle is None and keep is None:
            raise ValueError(
                "evict needs max_idle or keep, got None for both. Write, say,"
                " evict(max_idle=10_000)."
            )
        if self._is_private():
            raise ValueError(
                "evict is refused with a private optimizer, because find does not"
                " mark ids as seen, and an evicted id could not return. Choose fewer"
                " ids with select_ids."
            )
        self._refuse_stack()
        idles = _limits("max_idle", max_idle, self.vocabularies)
        counts = _limits("keep", keep, self.vocabularies)
        limits = {name: (idles.get(name), counts.get(name)) for name, _ in self._keyed}
        limits = {name: own for name, own in limits.items() if jax.tree.leaves(own)}
        if store := self._store("evict"):
            return store.evict(self, limits)
        state = self
        for name, own in limits.items():
            vocab = eviction.evict(self.vocabularies[name], self._backlogs[name], *own)
            state = state._with(name, vocab)
        return state

    def shrink(
        self,
        *,
        decay: ArrayLike = 0.98,
        delete_threshold: ArrayLike = 0.8,
        max_unseen: ArrayLike = 30,
    ) -> "TrainState":
        """`jaxopt_pd.shrink`, which also forgets the evicted ids in all their leaves.

        An id is forgotten once all show/click tables of its vocabulary have evicted it,
        unless its batch still awaits a step. To work in place, this uses up the state
        that it is called on, as a step that donates it does.
        """
        self._refuse_stack()
        settings = lifecycle.checked_settings(
            self.opt_state, decay, delete_threshold, max_unseen
        )
        store = self._store("shrink")
        return (
            store.shrink(self, settings) if store else shrinking.shrink(self, settings)
        )

    def grow(self, name: str, num_rows: int) -> "TrainState":
        """Lengthens a vocabulary, its leaves and their state, on the same devices.

        A jitted step is compiled again for the new size. Each id keeps its row, unless
        the tables are sharded: then all get new rows, the counts of `min_count` start
        again, and `num_rows` is rounded up to a multiple of their devices. So call it
        there only when no batch has been assigned ahead of its step.
        """
        keying.check_name(name, self.vocabularies)
        vocab, tables = self.vocabularies[name], dict(self._keyed)[name]
        self._refuse_deferred(tables, "grow")
        vocabulary.check_growth(len(sharded.parts_of(vocab).ids), num_rows)
        if store := self._store("grow"):
            return store.grow(self, name, num_rows)
        if isinstance(vocab, ShardedVocabulary):
            self._refuse_tracers("grow")
            parts = vocab.parts._replace(refused=jnp.zeros(()))
            return moving.moved(
                self, name, parts, len(vocab.ids), num_rows, vocab.route
            )
        leaves, tree = jax.tree.flatten(self.params, resetting.is_wrapped)
        uses: list[Vocabulary | None] = [None] * len(leaves)
        for table in tables:
            old = leaves[table.position]
            leaves[table.position] = resetting.with_start(
                moving.zeros_like(old, num_rows), old
            )
            uses[table.position] = vocab
        params, opt_state, grown = resetting.grow_state(
            self.tx,
            tree.unflatten(leaves),
            self.opt_state,
            vocabulary=tree.unflatten(uses),
        )
        vocab = jax.tree.leaves(grown, lambda x: isinstance(x, Vocabulary))[0]
        return dataclasses.replace(self, params=params, opt_state=opt_state)._with(
            name,
            vocab._replace(refused=jnp.zeros_like(vocab.refused)),
            moving.with_length(self._changes[name], vocab),
        )

    def take_changes(
        self, *, full: bool = False
    ) -> "tuple[dict[str, pa.Table], TrainState]":
        """The ids that have changed or left since the last call. It needs pyarrow.

        Applying the deltas in order gives a copy of the rows of all ids. The other
        leaves and the "unknown" rows belong to no id, and are not in a delta.

        Args:
            full: Whether to list the ids that have not changed too, as you must after
                `dataclasses.replace(state, params=...)`.

        Returns:
            `(delta, state)`. `delta[name]` is a `pyarrow.Table` with each id once, in
            rising order. Its columns are `id`, which is `unpack_ids(packed)`,
            `removed`, and the rows of each leaf, in at least float32, under its path as
            in `"params/item/embedding"`. A removed id has zeros.
        """
        self._refuse_tracers("take_changes")
        self._refuse_stack()
        for _, tables in self._keyed:
            self._refuse_deferred(tables, "take_changes")
            changes.check_columns([table.column for table in tables])
        if store := self._store("take_changes"):
            return store.take_changes(self, full)
        deltas, state = {}, self
        for name, tables in self._keyed:
            vocab = self.vocabularies[name]
            columns = {table.column: table.of(self.params) for table in tables}
            deltas[name] = changes.take(self._changes[name], vocab, columns, full)
            state = state._with(name, vocab, changes.after_export(vocab))
        return deltas, state

    def save(self, folder: checkpoints.Folder) -> None:
        """Replaces the checkpoint in `folder`, by Orbax.

        However the process ends, the folder holds this checkpoint or the last one
        whole. With several processes, all call it.
        """
        self._refuse_tracers("save")
        self._refuse_stack()
        if self._ticket is not None:
            raise ValueError(
                "save needs a state with all its rows, got one whose other rows are in"
                " a RowStore. Call store.commit(state)."
            )
        checkpoints.save(folder, self, restoring.labels(self))

    def restore(self, folder: checkpoints.Folder) -> "TrainState":
        """The state that `save` left in `folder`, with tables of the saved lengths.

        The optimizer, the initializers and the devices are those of this state. All
        numbers are the saved ones, `min_count` too. If the tables were sharded over
        another number of devices, the ids get new rows as in `grow`, and the tables get
        longer if the devices do not divide them or one would be too full.

        Raises:
            FileNotFoundError: If the folder holds no checkpoint.
            ValueError: If its leaves are not those of this model and optimizer, or
                are keyed in another way. It names the leaf.
        """
        return restoring.restore(self._without_store(), folder)

    def __repr__(self) -> str:
        if not isinstance(self.step, jax.Array):
            return f"TrainState(params={self.params!r})"
        each = "".join(
            f", {name!r}: {x.size} ids in {x.ids.shape[-2]} rows, {x.refused} refused"
            for name, x in self.vocabularies.items()
        )
        return f"TrainState(step {self.step}{each})"

    def _with(
        self,
        name: str,
        vocab: AnyVocabulary,
        changes: Changes | None = None,
        backlog: Backlog | None = None,
    ) -> "TrainState":
        return dataclasses.replace(
            self,
            vocabularies=self.vocabularies | {name: vocab},
            _changes=self._changes | {name: changes or self._changes[name]},
            _backlogs=self._backlogs | {name: backlog or self._backlogs[name]},
        )

    def _holds(self, *kinds: type) -> bool:
        return any(isinstance(x, kinds) for x in layout.named_tuples(self.opt_state))

    def _is_private(self) -> bool:
        return self._holds(PrivateState, PlannedState)

    def _store(self, method: str) -> backing.Backing | None:
        if self._ticket is None:
            return None
        self._refuse_tracers(f"With a RowStore, {method}")
        return backing.of(self._ticket)

    def _without_store(self) -> "TrainState":
        return dataclasses.replace(self, _ticket=None)

    def _refuse_stack(self) -> None:
        if jnp.ndim(self.step):
            raise ValueError(
                f"state must be that of one device, got a stack of {len(self.step)}."
                " Take one replica: jax.tree.map(lambda x: x[0], state)."
            )

    def _refuse_tracers(self, method: str) -> None:
        if _checks.is_traced(self.step):
            raise TypeError(f"{method} works on the host. Call it outside jit.")

    def _refuse_deferred(self, tables: tuple[Table, ...], method: str) -> None:
        for table in tables:
            if resetting.is_wrapped(keying.leaves_of(self.params)[table.position]):
                raise ValueError(
                    f"{method} needs plain arrays, got {table.column}, whose noise is"
                    " still deferred. Make a TrainState of the model from"
                    " privacy.release."
                )


def _limits(argument: str, given: object, names: Collection[str]) -> dict[str, Any]:
    """By name, None, a tracer, or a count that fits int32."""

    def checked(value: object) -> object:
        if value is None or _checks.is_traced(value):
            return value
        return min(_checks.integer(argument, value, 0), 2**31 - 1)

    each = keying.by_name(argument, given, names)
    return {name: checked(value) for name, value in each.items()}
