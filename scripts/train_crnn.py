#!/usr/bin/env python3
"""Train a small CRNN with CTC in Keras from shards, and report how many held-out words it reads exactly.

    train_crnn.py DATASET [--epochs 2] [--checkpoints FOLDER]

DATASET needs the splits train and val. With --checkpoints, a killed run goes on where it was.
"""

import argparse

import keras

import shardkit

HEIGHT, WIDTH, TIME_STEPS = 32, 160, 40


def crnn(classes: int) -> keras.Model:
    image = keras.Input((HEIGHT, WIDTH, 1), dtype="uint8")
    features = keras.layers.Rescaling(1 / 127.5, -1)(image)
    for filters, strides in (16, 2), (32, 2), (64, (2, 1)):
        features = keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False)(features)
        features = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(features))
    columns = keras.layers.Reshape((TIME_STEPS, -1))(keras.layers.Permute((2, 1, 3))(features))
    columns = keras.layers.Dense(128, activation="relu")(columns)
    columns = keras.layers.Add()(
        [columns, keras.layers.Bidirectional(keras.layers.GRU(64, return_sequences=True))(columns)]
    )
    return keras.Model(image, keras.layers.Dense(classes)(columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoints")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)

    train, val = shardkit.open(args.dataset, "train"), shardkit.open(args.dataset, "val")
    pixels = {"size": (HEIGHT, WIDTH), "channels": 1}
    batches, val_batches = (
        data.tf_dataset(64, fields=("image", "label"), time_steps=TIME_STEPS, **pixels) for data in (train, val)
    )

    model = crnn(len(train.alphabet))
    rate = keras.optimizers.schedules.CosineDecay(4e-3, args.epochs * len(batches))
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), keras.losses.CTC())
    callbacks = [shardkit.KerasCheckpoint(batches, args.checkpoints)] if args.checkpoints else []
    model.fit(
        batches.prefetch(2),
        validation_data=val_batches,
        epochs=args.epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=2,
    )

    right = 0
    for images, texts in val.batches(256, fields=("image", "text"), **pixels):
        right += sum(texts == val.alphabet.decode_ctc(model.predict_on_batch(images)))
    print(f"Read {right:,} of {len(val):,} held-out words exactly: {right / len(val):.1%}")


if __name__ == "__main__":
    main()
