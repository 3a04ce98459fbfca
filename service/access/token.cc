#include "service/access/token.h"

#include <fmt/format.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace healthpill::access {

Token Token::Generate() {
  std::random_device random("/dev/urandom");
  return Token(fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random()));
}

absl::StatusOr<Token> Token::Parse(std::string_view text, std::string_view source) {
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string token(
      absl::StripAsciiWhitespace(absl::StripPrefix({text.data(), text.size()}, kByteOrderMark)));
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        fmt::format("{} must hold a token: one word of printable ASCII", source));
  }
  return Token(token);
}

bool Token::Admits(std::string_view guess) const {
  return !is_required() || (guess.size() == text_.size() &&
                            CRYPTO_memcmp(guess.data(), text_.data(), text_.size()) == 0);
}

bool Token::AdmitsBearer(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const bool is_bearer =
      absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, kScheme);
  return Admits(is_bearer ? authorization.substr(kScheme.size()) : "");
}

}  // namespace healthpill::access
