"""A pretrained model with its task, as a model function."""

from collections.abc import Collection, Sequence

from singa_py import graph
from singa_py.column_names import INPUT, MASK, MATCH, TARGET, TYPES
from singa_py.graph import Expression, Ids
from singa_py.graph.algorithms import allows_fast_algorithms
from singa_py.graph.ops.nn.kept_tokens import labelled_tokens
from singa_py.graph.ops.nn.losses import label_weights
from singa_py.graph.ops.shape.shapes import stack_batch
from singa_py.hub import Repository
from singa_py.nn.initial import Loaded
from singa_py.nn.losses import Loss, Net, Terms
from singa_py.nn.scope import Scope
from singa_py.pretrained.adaptation import Adaptation
from singa_py.pretrained.blocks import Block
from singa_py.pretrained.families import family_of
from singa_py.pretrained.families.family import Decoder, TextFamily
from singa_py.pretrained.pooling import normalised, pooling_of
from singa_py.pretrained.settings import Lora, Task
from singa_py.pretrained.tokens import Keep, SuffixTokens, Tokens, first_token, last_token
from singa_py.pretrained.tuning import Tuning, layer_of
from singa_py.pretrained.weights import OUTPUT_WEIGHT
from singa_py.tensor import Table

_COSINE_SCALE = 20.0


class Network:
    def __init__(
        self,
        repository: Repository,
        adaptation: Adaptation,
        task: Task,
        loss: Loss,
        columns: Collection[str],
        lora: Lora | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        """Only the repository's small files are read."""
        self.family = family = family_of(repository)
        self.adaptation, self.task, self._loss, self._columns = adaptation, task, loss, columns
        targets = (lora and lora.targets) or family.lora_targets
        self.tuning = Tuning(lora, targets, freeze, adaptation.fresh, family.head, family.spellings)
        self.pooling = pooling_of(repository, family) if task == "embed" else None

    def __call__(self, batch: Table, scope: Scope) -> Terms:
        recorded = scope._call.recorded
        if recorded is None or not isinstance(self.family, TextFamily):
            return self._terms(scope)
        # A task leaves out the tokens that it does not read, and a layer's values must have all.
        tokens = Tokens(scope, INPUT, TYPES if TYPES in self._columns else None)
        if self.task == "generate":
            scope.record(layer_of(OUTPUT_WEIGHT), self.next_token_scores(scope, tokens))
        else:
            self.family.hidden(self._model(scope), tokens)
        whole = {name: list(values) for name, values in recorded.items()}
        terms = self._terms(scope)
        recorded.update(whole)
        return terms

    def _terms(self, scope: Scope) -> Terms:
        for name, shape in self.adaptation.spare.items():
            owner = scope.child(layer_of(name), frozen=True)
            owner.table(name.rpartition(".")[2], shape, Loaded())
        if self.task == "generate":
            return self._generate(scope)
        if self.task == "embed":
            return self._embed(scope)
        output = self._scores(scope)
        terms = self._loss.terms(output, scope, Net(None, scope.input))
        if MASK in self._columns:
            mask = scope.input(MASK)
            terms = {name: term * mask for name, term in terms.items()}
        return terms | {"output": output}

    def _model(self, scope: Scope) -> Block:
        return Block(scope, self.tuning, self.family.initializer_range)

    def _scores(self, scope: Scope) -> Expression:
        family, model, units = self.family, self._model(scope), len(self.adaptation.labels)
        if isinstance(family, TextFamily):
            types = TYPES if TYPES in self._columns else None
            scores = family.classify(model, Tokens(scope, INPUT, types), units)
        else:
            scores = family.classify(model, scope.input(INPUT), units)
        if (quantity := self.adaptation.quantity) and not family.head_has_bias:
            # An export has no bias to add the target's mean with, so the weights must learn it.
            return scores - quantity.shift / quantity.scale
        return scores

    def _embed(self, scope: Scope) -> Terms:
        """Each query must pick its own match among those of its grain."""
        output = self._vectors(scope, INPUT)
        matches = stack_batch(normalised(self._vectors(scope, MATCH)))
        scores = graph.linear(normalised(output), matches) * _COSINE_SCALE
        return _against(scores, Ids.of(range(output.dim.batch))) | {"output": output}

    def _vectors(self, scope: Scope, column: str) -> Expression:
        family, pooling = self.family, self.pooling
        assert isinstance(family, TextFamily) and pooling is not None
        mode, keep = (
            ("lasttoken", last_token) if isinstance(family, Decoder) else ("cls", first_token)
        )
        tokens = Tokens(scope, column)
        hidden = family.hidden(
            self._model(scope), tokens, keep if pooling.modes == (mode,) else None
        )
        return pooling.of(hidden)

    def _generate(self, scope: Scope) -> Terms:
        labels, tokens = scope.ids(TARGET), Tokens(scope, INPUT)
        if group := self._examples_that_share(scope):
            suffixes = SuffixTokens(scope, INPUT, labels, group)
            labels, tokens = suffixes.labels, suffixes

        def keep(x: Expression) -> Expression:
            nonlocal labels
            x, labels = labelled_tokens(x, labels)
            return x

        scores = self.next_token_scores(scope, tokens, keep)
        return _against(scores, labels)

    def _examples_that_share(self, scope: Scope) -> int | None:
        """How many consecutive examples keep one copy of a common prefix. None to share nothing."""
        call, family, lora = scope._call, self.family, self.tuning.lora
        assert isinstance(family, Decoder)
        # The declaring call sizes the passes. It has one example twice, so sharing would halve it.
        if call.may_declare:
            return None
        if not scope.training:
            return call.inputs.rows
        if family.has_dropout or (lora and lora.dropout):
            return None
        # The examples' gradients meet in the prefix, and only the tree may add across grains.
        return (call.grain or call.inputs.rows) if allows_fast_algorithms() else 1

    def at_every_token(self, batch: Table, scope: Scope) -> Terms:
        """A model function for `generate` whose output is the scores of each token's successor."""
        scores = self.next_token_scores(scope, Tokens(scope, INPUT))
        return _against(scores, scope.ids(TARGET)) | {"output": scores}

    def next_token_scores(
        self, scope: Scope, tokens: Tokens, keep: Keep | None = None
    ) -> Expression:
        """(time, vocabulary), for the tokens that `keep` picks or else for all."""
        family, model = self.family, self._model(scope)
        assert isinstance(family, Decoder)
        hidden = family.hidden(model, tokens, keep)
        name = family.token_table if self.adaptation.is_tied else OUTPUT_WEIGHT
        return graph.linear(hidden, model.tensor(name, (family.vocab_size, hidden.dim.shape[-1])))


def _against(scores: Expression, labels: Ids) -> Terms:
    return {
        "loss": graph.cross_entropy(scores, labels),
        "accuracy": graph.is_correct(scores, labels),
        "weight": label_weights(scores, labels, None),
    }
