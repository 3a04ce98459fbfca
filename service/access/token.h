// The secret that a client shows to use the page, the HTTP API or the native API.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace healthpill::access {

class Token {
 public:
  // Admits everyone.
  Token() = default;

  static Token Generate();

  // From what a file or a variable holds. `source` names that in an error, which never quotes it.
  static absl::StatusOr<Token> Parse(std::string_view text, std::string_view source);

  bool is_required() const { return !text_.empty(); }
  const std::string& text() const { return text_; }

  // How long these take tells nothing of how close a guess was.
  bool Admits(std::string_view guess) const;
  bool AdmitsBearer(std::string_view authorization) const;

 private:
  explicit Token(std::string text) : text_(std::move(text)) {}

  std::string text_;
};

}  // namespace healthpill::access
