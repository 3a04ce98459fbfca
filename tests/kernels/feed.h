// Streams test tensors through an engine.
#pragma once

#include <future>
#include <random>
#include <vector>

#include "kernels/engine.h"
#include "tests/kernels/cases.h"

namespace healthpill {

// Adds the bytes in chunks of up to `max_chunk` bytes, each in slices, all cut at random places.
std::future<Pill> Feed(Engine& engine, const Case& tensor, size_t max_chunk, std::mt19937& random);

// Adds the bytes in one piece.
std::future<Pill> Feed(Engine& engine, const Case& tensor);

// Feeds all the tensors, flushes, and expects each pill to match the reference.
void ExpectRightPills(Engine& engine, const std::vector<Case>& tensors, size_t max_chunk,
                      unsigned seed = 1);

}  // namespace healthpill
