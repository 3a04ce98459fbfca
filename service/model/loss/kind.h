// What a scalar's name says of it as a loss.
#pragma once

#include <cstdint>
#include <string_view>

namespace healthpill {

// From kTerm on, these are losses of training, and the later ones say more of the whole.
enum class LossKind : uint8_t {
  kNone,        // "loss_scale", "best_loss"
  kValidation,  // "val_loss"
  kTerm,        // "router_loss"
  kTotal,       // "train/loss"
  kPlain,       // "loss"
  kObjective,   // Known by its place in a graph, whatever its name.
};

LossKind LossKindOf(std::string_view name);

}  // namespace healthpill
