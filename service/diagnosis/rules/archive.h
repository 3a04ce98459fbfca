// Turns the rules' memory into bytes and back, for this very build of the program.
//
// A value is plain bytes, a standard container, or a class with a member such as
//
//   void Fields(Archive& archive) { archive(a_, b_); }
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace healthpill::diagnosis {

class Archive {
 public:
  // For saving.
  Archive() = default;

  // For loading.
  explicit Archive(std::string_view bytes) : is_loading_(true), unread_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (Transfer(values), ...);
  }

  std::string saved() && { return std::move(saved_); }

  // Whether loading took all the bytes, and wanted no more.
  bool is_whole() const { return !is_short_ && unread_.empty(); }

 private:
  template <class Value>
  void Transfer(Value& value) {
    if constexpr (std::is_empty_v<Value>) {
      // In a tuple it may share its address with another value.
    } else if constexpr (std::is_trivially_copyable_v<Value>) {
      TransferBytes(&value, sizeof value);
    } else if constexpr (requires { value.resize(0); }) {
      value.resize(TransferSize(value.size()));
      for (auto& element : value) Transfer(element);
    } else {
      value.Fields(*this);
    }
  }

  template <class... Values>
  void Transfer(std::tuple<Values...>& values) {
    std::apply(*this, values);
  }

  template <class Key, class Value>
  void Transfer(std::map<Key, Value>& map) {
    auto entry = map.begin();
    for (size_t left = TransferSize(map.size()); left > 0; --left) {
      Key key = is_loading_ ? Key() : entry++->first;
      Transfer(key);
      Transfer(map[key]);
    }
  }

  size_t TransferSize(size_t size) {
    Transfer(size);
    is_short_ |= is_loading_ && size > unread_.size();
    return is_short_ ? 0 : size;
  }

  void TransferBytes(void* value, size_t size) {
    is_short_ |= is_loading_ && size > unread_.size();
    if (!is_loading_) {
      saved_.append(static_cast<const char*>(value), size);
    } else if (!is_short_) {
      std::memcpy(value, unread_.data(), size);
      unread_.remove_prefix(size);
    }
  }

  const bool is_loading_ = false;
  bool is_short_ = false;
  std::string_view unread_;
  std::string saved_;
};

}  // namespace healthpill::diagnosis
