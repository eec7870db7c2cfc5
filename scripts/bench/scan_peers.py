"""Pass over TFRecords with stock TensorFlow, which checks each CRC, and print the seconds.

scan_peers.py plain|tuned FOLDER
"""

import glob
import os
import sys
import time

import tensorflow as tf

if __name__ == "__main__":
    options = (
        {"buffer_size": 1 << 22, "num_parallel_reads": len(os.sched_getaffinity(0))} if sys.argv[1] == "tuned" else {}
    )
    started = time.perf_counter()
    for _ in tf.data.TFRecordDataset(glob.glob(f"{sys.argv[2]}/*.tfrecord"), **options).batch(4096):
        pass
    print(time.perf_counter() - started)
