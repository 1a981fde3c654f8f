"""No field is ignored silently: changing it changes the job, is refused, or gets a notice."""

from google.protobuf import text_format

from singa_py.errors import JobError
from singa_py.jobconf import translate
from singa_py.jobconf.schema import ENUMS, MESSAGES, UNUSED_MESSAGES, job_class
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


def other_values(message, field):
    value = getattr(message, field.name)
    old = (value[0] if value else None) if field.is_repeated else value
    if field.message_type:
        return [None]
    if field.enum_type:
        return [number for number in field.enum_type.values_by_number if number != old] or [old]
    if field.type == field.TYPE_STRING:
        return [f"{old or ''}z"]
    return [not old] if field.type == field.TYPE_BOOL else [(old or 0) + 5, 0]


def change(message, field, new):
    """A block is added, with its required fields."""
    value = getattr(message, field.name)
    if field.message_type:
        block = value.add() if field.is_repeated else value
        block.SetInParent()
        for inner in field.message_type.fields:
            if inner.is_required:
                change(block, inner, other_values(block, inner)[0])
    elif field.is_repeated:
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


def is_noticed(original, before, index, field, new):
    job, name = job_class()(), field.name
    job.CopyFrom(original)
    change(list(blocks(job))[index], field, new)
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
                values = other_values(block, field)
                if not any(is_noticed(job, before, index, field, new) for new in values):
                    silent.append((getattr(block, "name", "") or kind, field.name))
    messages = job.DESCRIPTOR.file.message_types_by_name
    used = MESSAGES.keys() - UNUSED_MESSAGES
    assert tried == {(name, field.name) for name in used for field in messages[name].fields}
    # These names are ones that nothing refers to.
    assert set(silent) == {("loss", "name"), ("accuracy", "name"), ("Param", "name")}


def test_every_layer_type_is_translated_or_named_on_the_way_to_the_loss():
    for kind in ENUMS["LayerType"].split():
        try:
            table = translate("j", confs.edited(confs.IMAGES, "kReLU", kind)).table
        except JobError as error:
            assert 'layer "relu"' in str(error)
        else:
            assert "relu" in [layer["name"] for layer in table["model"]["layers"]]


def test_what_singa_knows_and_training_never_uses_gets_a_notice():
    deployed = 'layer { name: "served" type: kSoftmax srclayers: "ip" include: kDeploy }'
    text = confs.edited(confs.IMAGES, "neuralnet {", f"neuralnet {{ {deployed}")
    stated = "type: kCudnnSoftmax softmax_conf { num_softmax_per_instance: 3 } bm_conf {}"
    text = confs.edited(text, "type: kCudnnSoftmax", stated)
    text = confs.edited(text, 'name: "w2"', 'name: "w2" type: kParam shape: 3')
    made = translate("j", text)
    assert made.table == translate("j", confs.IMAGES).table
    for word in ('"served"', "softmax_conf: no effect", "bm_conf: no effect", "shape: no effect"):
        assert any(word in notice for notice in made.notices), word
