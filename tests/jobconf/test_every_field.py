"""No field is ignored silently: changing it changes the job, is refused, or gets a notice."""

from google.protobuf import text_format

from singa_py.errors import JobError
from singa_py.jobconf import translate
from singa_py.jobconf.schema import ENUMS, MESSAGES, job_class
from tests.jobconf import confs

UPDATERS = [
    "type: kAdaGrad learning_rate { type: kLinear linear_conf { change_freq: 2 final_lr: 1 } }",
    "type: kAdaDelta adadelta_conf { rho: 0.5 } "
    "learning_rate { type: kExponential exponential_conf { change_freq: 2 } }",
    "type: kAdam adam_conf { beta1: 0.5 beta2: 0.5 } "
    "learning_rate { type: kInverse inverse_conf { gamma: 1 pow: 1 } }",
    "type: kAdamMax adammax_conf { beta1: 0.5 beta2: 0.5 } "
    "learning_rate { type: kInverseT inverset_conf { final_lr: 2 } }",
    "type: kNesterov learning_rate { type: kFixedStep fixedstep_conf { step: 0 step_lr: 1 } }",
]


def change(message, field):
    """Another value than the present one. A block gets its required fields."""
    value = getattr(message, field.name)
    if field.message_type:
        block = value.add() if field.is_repeated else value
        block.SetInParent()
        for inner in field.message_type.fields:
            if inner.is_required:
                change(block, inner)
        return
    old = (value[0] if value else None) if field.is_repeated else value
    if field.enum_type:
        new = ((old or 0) + 1) % len(field.enum_type.values)
    elif field.type == field.TYPE_STRING:
        new = f"{old or ''}z"
    else:
        new = not old if field.type == field.TYPE_BOOL else (old or 0) + 5
    if field.is_repeated:
        value[:1] = [new]
    else:
        setattr(message, field.name, new)


def blocks(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for block in value if field.is_repeated else [value]:
                yield from blocks(block)


def outcome(job):
    table, notices = (made := translate("j", text_format.MessageToString(job))).table, made.notices
    return table, {notice.split(": ", 1)[1] for notice in notices}


def is_noticed(job, before, name):
    try:
        table, notices = outcome(job)
    except JobError:
        return True
    return table != before[0] or any(name in n or "SINGA job" in n for n in notices - before[1])


def test_every_field_of_the_schema_counts():
    whole = [confs.IMAGES, confs.TEXT, confs.EMBEDDED, confs.RBM, confs.AUTOENCODER]
    texts = whole + [confs.edited(confs.RBM, "type: kSGD", updater) for updater in UPDATERS]
    tried, seen, silent = set(), set(), []
    for text in texts:
        job = text_format.Parse(text, job_class()())
        before = outcome(job)
        for index, block in enumerate(blocks(job)):
            kind = block.DESCRIPTOR.name
            if (content := (kind, block.SerializeToString())) in seen:
                continue
            seen.add(content)
            for field in block.DESCRIPTOR.fields:
                is_new_block = field.message_type and not field.is_repeated
                if is_new_block and (block.HasField(field.name) or (kind, field.name) in tried):
                    tried.add((kind, field.name))
                    continue
                tried.add((kind, field.name))
                changed = job_class()()
                changed.CopyFrom(job)
                change(list(blocks(changed))[index], field)
                if not is_noticed(changed, before, field.name):
                    silent.append((getattr(block, "name", "") or kind, field.name))
    messages = job.DESCRIPTOR.file.message_types_by_name
    assert tried == {(name, field.name) for name in MESSAGES for field in messages[name].fields}
    # These change nothing in SINGA either: a name that nobody uses, and the cuDNN twin of a type.
    assert set(silent) == {("loss", "name"), ("accuracy", "name"), ("Param", "name")} | {
        ("loss", "type"),
        ("norm", "type"),
        ("tanh", "type"),
    }


def test_every_layer_type_is_translated_or_named_on_the_way_to_the_loss():
    for kind in ENUMS["LayerType"].split():
        try:
            table = translate("j", confs.edited(confs.IMAGES, "kReLU", kind)).table
        except JobError as error:
            assert 'layer "relu"' in str(error)
        else:
            assert "relu" in [layer["name"] for layer in table["model"]["layers"]]
