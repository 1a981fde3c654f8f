"""The fields of a job.conf, from which the protobuf library makes its message classes.

A field is `name:type`, then `!` if it is required, `*` if it is a list, or `=default`. The text
format has no use for field numbers, so fields and enums are not numbered as in SINGA.
Real numbers are doubles, so that a translation shows 0.01 as it was written.
"""

import functools
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ENUMS = {
    "Algorithm": "kBP kBPTT kCD",
    "UpdaterType": "kSGD kNesterov kAdaGrad kRMSProp kAdaDelta kAdam kAdamMax",
    "RateType": "kFixed kStep kLinear kExponential kInverse kInverseT kFixedStep",
    "InitType": """kConstant kGaussian kUniform kGaussianSqrtFanIn kUniformSqrtFanIn
        kUniformSqrtFanInOut""",
    "Phase": """kTrain kVal kTest kDeploy kUnknown kPositive kNegative kForward kBackward kLoss
        kAggGrad""",
    "ParamType": "kParam",
    "Connection": "kUnrollOneToOne kUnrollOneToAll kUnrollFirstToLast kUnrollCustomized",
    "Pool": "MAX AVG",
    "Function": "RELU SIGMOID TANH STANH",
    "LayerType": """kRecordInput kCSVInput kImagePreprocess kCharRNN kOneHot kRNNLabel
        kInnerProduct kConvolution kCConvolution kCudnnConv kPooling kCPooling kCudnnPool kLRN
        kCudnnLRN kDropout kReLU kSigmoid kSTanh kActivation kCudnnActivation kSoftmax kCudnnSoftmax
        kEmbedding kGRU kCudnnBM kRBMVis kRBMHid kSoftmaxLoss kCudnnSoftmaxLoss kEuclideanLoss
        kArgSort kAccuracy kCSVOutput kRecordOutput""",
}

_WINDOW = """kernel:int=3 kernel_x:int=3 kernel_y:int=3 pad:int pad_x:int pad_y:int
    stride:int={0} stride_x:int={0} stride_y:int={0}"""

UNUSED_MESSAGES = {
    "Group": "layer:string*",
    "Softmax": "num_softmax_per_instance:int=1",
    "Bm": "",
    "Data": "path:string batchsize:int random_skip:int",
    "Mnist": """norm_a:double norm_b:double kernel:int sigma:double alpha:double beta:double
        gamma:double resize:int elastic_freq:int""",
    "Dummy": "input:bool output:bool shape:int*",
    "RnnDummy": "dynamic_srclayer:string shape:int* integer:bool low:double high:double",
    "Concate": "concate_dim:int num_concates:int",
    "Slice": "slice_dim:int num_slices:int",
    "Split": "num_splits:int",
}
"""Blocks that SINGA parses and never reads, or reads only in layers that are refused here."""

MESSAGES = UNUSED_MESSAGES | {
    "Job": """name:string neuralnet:Net! updater:Updater! cluster:Cluster train_steps:int!
        train_one_batch:Batch! test_steps:int validate_steps:int step:int
        disp_freq:int disp_after:int test_freq:int test_after:int
        validate_freq:int validate_after:int checkpoint_freq:int checkpoint_after:int
        checkpoint_path:string* reset_param_version:bool=true warmup_steps:int gpu:int*
        debug:bool num_openblas_threads:int=1 id:int resume:bool""",
    "Batch": "alg:Algorithm! cd_conf:Cd",
    "Cd": "cd_k:int=1",
    "Cluster": """nworker_groups:int=1 nserver_groups:int=1 nworkers_per_group:int=1
        nservers_per_group:int=1 nworkers_per_procs:int=1 nservers_per_procs:int=1 sync_freq:int=1
        workspace:string server_worker_separate:bool share_memory:bool=true start_port:int=6723
        poll_time:int=100""",
    "Updater": """type:UpdaterType! momentum:double weight_decay:double delta:double=1e-8
        clip_low:double clip_high:double learning_rate:Rate rmsprop_conf:RmsProp
        adadelta_conf:AdaDelta adam_conf:Adam adammax_conf:Adam""",
    "RmsProp": "rho:double!",
    "AdaDelta": "rho:double!=0.9",
    "Adam": "beta1:double!=0.9 beta2:double!=0.999",
    "Rate": """type:RateType base_lr:double=0.01 step_conf:Step linear_conf:Linear
        exponential_conf:Exponential inverse_conf:Inverse inverset_conf:InverseT
        fixedstep_conf:FixedStep""",
    "Step": "gamma:double! change_freq:int!",
    "Linear": "change_freq:int! final_lr:double!",
    "Exponential": "change_freq:int!",
    "Inverse": "gamma:double! pow:double!",
    "InverseT": "final_lr:double!",
    "FixedStep": "step:int* step_lr:double*",
    "Net": "layer:Layer* partition_dim:int unroll_len:int=1 layer_group:Group*",
    "Layer": """name:string! type:LayerType! srclayers:string* param:Param* include:Phase*
        exclude:Phase* partition_dim:int unroll_len:int=1 unroll_conn_type:Connection* shift:int*
        share_src_blobs:bool store_conf:Store rgbimage_conf:Image char_rnn_conf:CharRnn
        onehot_conf:OneHot innerproduct_conf:InnerProduct convolution_conf:Convolution
        pooling_conf:Pooling lrn_conf:Lrn dropout_conf:Dropout relu_conf:Relu
        activation_conf:Activation embedding_conf:Embedding gru_conf:Gru rbm_conf:Rbm
        softmaxloss_conf:SoftmaxLoss argsort_conf:ArgSort softmax_conf:Softmax bm_conf:Bm
        sharddata_conf:Data lmdbdata_conf:Data mnist_conf:Mnist dummy_conf:Dummy
        rnn_dummy_conf:RnnDummy concate_conf:Concate slice_conf:Slice split_conf:Split
        unroll_index:int partition_id:int num_partitions:int=1""",
    "Param": """name:string init:Init lr_scale:double=1 wd_scale:double=1 share_from:string
        type:ParamType id:int owner:int partition_dim:int shape:int*""",
    "Init": "type:InitType value:double=1 mean:double std:double=1 low:double=-1 high:double=1",
    "Store": """backend:string path:string batchsize:int* shape:int* mean_file:string
        std_file:string mean_value:double std_value:double random_skip:int has_label:bool=true
        separator:string=, prefetching:bool encoded:bool""",
    "Image": "scale:double=1 cropsize:int mirror:bool meanfile:string",
    "CharRnn": "path:string vocab_path:string unroll_len:int=50 batchsize:int=1",
    "OneHot": "vocab_size:int",
    "InnerProduct": "num_output:int! transpose:bool bias_term:bool=true",
    "Convolution": f"""num_filters:int! {_WINDOW.format(1)} bias_term:bool=true
        workspace_byte_limit:int""",
    "Pooling": f"pool:Pool {_WINDOW.format(2)}",
    "Lrn": "local_size:int!=5 alpha:double=1 beta:double=0.75 knorm:double=1",
    "Dropout": "dropout_ratio:double=0.5",
    "Relu": "negative_slope:double",
    "Activation": "type:Function",
    "Embedding": "vocab_size:int! feature_dim:int=100",
    "Gru": "dim_hidden:int! bias_term:bool=true",
    "Rbm": "hdim:int! gaussian:bool bias_term:bool=true",
    "SoftmaxLoss": "topk:int=1 scale:double=1",
    "ArgSort": "topk:int=1",
}

# The parser also accepts an enum as a number, and SINGA's numbers must not match the wrong value.
_FIRST_ENUM_NUMBER = -(2**31)
_FIELD = re.compile(r"(\w+):(\w+)([!*]?)(?:=(.+))?")
_Field = descriptor_pb2.FieldDescriptorProto
_LABELS = {"": _Field.LABEL_OPTIONAL, "!": _Field.LABEL_REQUIRED, "*": _Field.LABEL_REPEATED}
_SCALARS = {
    "int": _Field.TYPE_INT32,
    "double": _Field.TYPE_DOUBLE,
    "bool": _Field.TYPE_BOOL,
    "string": _Field.TYPE_STRING,
}


@functools.cache
def job_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="job.proto", syntax="proto2")
    for name, values in ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split(), _FIRST_ENUM_NUMBER):
            enum.value.add(name=value, number=number)
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, kind, label, default) in enumerate(
            _FIELD.findall("\n".join(fields.split())), 1
        ):
            field = message.field.add(name=key, number=number, label=_LABELS[label])
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type = _Field.TYPE_ENUM if kind in ENUMS else _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            if default:
                field.default_value = default
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Job"))
