"""Small job.conf texts that between them use every block of the schema, and data for them."""

from pathlib import Path

import numpy as np

from singa_py.data.formats.singa.kvfile import write_records

IMAGES = """name: "images"
train_steps: 6 test_steps: 1 test_freq: 3 disp_freq: 2
train_one_batch { alg: kBP }
updater {
  type: kSGD momentum: 0.5 weight_decay: 0.01 clip_low: -4 clip_high: 2
  learning_rate { type: kStep base_lr: 0.05 step_conf { gamma: 0.5 change_freq: 4 } }
}
neuralnet {
  layer { name: "loss" type: kSoftmaxLoss srclayers: "ip" srclayers: "data" include: kTrain
    softmaxloss_conf { topk: 2 } }
  layer { name: "data" type: kRecordInput include: kTrain
    store_conf { backend: "kvfile" path: "train.bin" batchsize: 8 shape: [1, 9, 9] std_value: 255 }
  }
  layer { name: "data" type: kRecordInput include: kTest
    store_conf { path: "test.bin" shape: [1, 9, 9] std_value: 255 } }
  layer { name: "crop" type: kImagePreprocess srclayers: "data"
    rgbimage_conf { cropsize: 8 mirror: true } }
  layer { name: "conv" type: kCudnnConv srclayers: "crop"
    convolution_conf { num_filters: 3 kernel_x: 2 pad: 1 }
    param { name: "w1" init { type: kUniformSqrtFanIn value: 2 } }
    param { name: "b1" init { type: kConstant } lr_scale: 2 wd_scale: 0 } }
  layer { name: "pool" type: kCudnnPool srclayers: "conv" pooling_conf { pool: AVG pad: 1 } }
  layer { name: "relu" type: kReLU srclayers: "pool" relu_conf {} }
  layer { name: "norm" type: kLRN srclayers: "relu" lrn_conf { local_size: 3 } }
  layer { name: "tanh" type: kActivation srclayers: "norm" activation_conf { type: TANH } }
  layer { name: "drop" type: kDropout srclayers: "tanh" dropout_conf { dropout_ratio: 0.25 } }
  layer { name: "ip" type: kInnerProduct srclayers: "drop" innerproduct_conf { num_output: 3 }
    param { name: "w2" init { type: kGaussian std: 0.1 } }
    param { name: "b2" init { type: kConstant value: 0 } } }
  layer { name: "softmax" type: kCudnnSoftmax srclayers: "ip" include: kTest }
  layer { name: "accuracy" type: kAccuracy srclayers: "softmax" srclayers: "data" include: kTest
    argsort_conf { topk: 2 } }
}
cluster { workspace: "out" nworkers_per_group: 2 }
"""

_GRU_PARAMS = " ".join(
    f'param {{ name: "g{n}" init {{ type: kUniform value: 0.1 }} }}' for n in range(6)
)
TEXT = f"""train_steps: 4 train_one_batch {{ alg: kBPTT }}
updater {{ type: kRMSProp rmsprop_conf {{ rho: 0.9 }} }}
neuralnet {{
  unroll_len: 5
  layer {{ name: "data" type: kCharRNN unroll_len: 1
    char_rnn_conf {{ path: "input.txt" vocab_path: "vocab.txt" batchsize: 4 unroll_len: 5 }} }}
  layer {{ name: "label" type: kRNNLabel srclayers: "data" unroll_conn_type: kUnrollOneToAll }}
  layer {{ name: "in" type: kOneHot srclayers: "data" onehot_conf {{ vocab_size: 7 }} }}
  layer {{ name: "gru" type: kGRU srclayers: "in" gru_conf {{ dim_hidden: 4 bias_term: false }}
    {_GRU_PARAMS} }}
  layer {{ name: "ip" type: kInnerProduct srclayers: "gru" innerproduct_conf {{ num_output: 7 }}
    param {{ name: "w" init {{ type: kConstant value: 0 }} }}
    param {{ name: "b" init {{ type: kConstant value: 0 }} }} }}
  layer {{ name: "loss" type: kSoftmaxLoss srclayers: "ip" srclayers: "label" }}
}}
"""
EMBEDDED = TEXT.replace("kOneHot", "kEmbedding param { init { type: kGaussian } }").replace(
    "onehot_conf", "embedding_conf"
)

_VECTORS = """layer { name: "data" type: kRecordInput
    store_conf { path: "train.bin" batchsize: 8 shape: 81 std_value: 255 } }"""
RBM = f"""train_steps: 5 train_one_batch {{ alg: kCD cd_conf {{ cd_k: 2 }} }}
updater {{ type: kSGD }}
neuralnet {{
  {_VECTORS}
  layer {{ name: "vis" type: kRBMVis srclayers: "hid" srclayers: "data" rbm_conf {{ hdim: 4 }}
    param {{ name: "w" init {{ type: kGaussian std: 0.1 }} }}
    param {{ name: "a" init {{ type: kConstant value: 0 }} }} }}
  layer {{ name: "hid" type: kRBMHid srclayers: "vis" rbm_conf {{ hdim: 4 }}
    param {{ share_from: "w" }}
    param {{ name: "b" init {{ type: kConstant value: 0 }} }} }}
}}
cluster {{ workspace: "rbm/" }}
"""
AUTOENCODER = f"""train_steps: 1 train_one_batch {{ alg: kBP }}
checkpoint_path: "rbm/checkpoint/step5-worker0"
updater {{ type: kSGD learning_rate {{ base_lr: 0.25 }} }}
neuralnet {{
  {_VECTORS}
  layer {{ name: "down" type: kInnerProduct srclayers: "data" innerproduct_conf {{ num_output: 4 }}
    param {{ name: "w" }} param {{ name: "b" }} }}
  layer {{ name: "up" type: kInnerProduct srclayers: "down"
    innerproduct_conf {{ num_output: 81 transpose: true }}
    param {{ share_from: "w" }} param {{ name: "a" }} }}
  layer {{ name: "loss" type: kEuclideanLoss srclayers: "up" srclayers: "data" }}
}}
"""


def edited(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new, 1)
    return text


def write_data():
    """Into the working folder. Returns the training images."""
    images = np.random.default_rng(0).integers(0, 256, (20, 1, 9, 9), np.uint8)
    for name in ("train.bin", "test.bin"):
        with open(name, "wb") as file:
            write_records(file, zip(images, np.arange(20) % 3, strict=True))
    Path("input.txt").write_text("abcabdace" * 20)
    Path("vocab.txt").write_text("edcba")
    return images
