#!/usr/bin/env bash
# Trains the demo store again: rebuild.sh STORE [--data PATH]. Under an hour on one core.
set -euo pipefail
store=$1
shift

easydub-store train "$store" --forget-set none --n-models 50 --seed 0 "$@" \
    --width 8 --epochs 40 --batch-size 50 --n-train 200 --n-val 200

# CIFAR-10 is stored in random order, so every k-th image is a random choice.
sets=$(mktemp -d)
seq 0 20 199 > "$sets/1.txt"
seq 5 10 199 > "$sets/2.txt"
easydub-store add-forget-set "$store" "$sets/1.txt" --description "every 20th image"
easydub-store add-forget-set "$store" "$sets/2.txt" --description "every 10th image"
rm -r "$sets"

for z in 1 2; do
    easydub-store train "$store" --forget-set $z --n-models 50 --seed 0 "$@"
    easydub-store unlearn "$store" --forget-set $z --n-models 50 "$@" --method finetune \
        --param lr=0.2 --param epochs=12 --epoch 1 --epoch 5 --epoch 11
    easydub-store unlearn "$store" --forget-set $z --n-models 50 "$@" --method ascent \
        --param lr=0.1 --param epochs=6
done
easydub-store unlearn "$store" --forget-set 2 --n-models 50 "$@" --method retrain
