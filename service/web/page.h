// The page, and the routes from which it reads the store.
#pragma once

#include <optional>
#include <string>

#include "service/http/route.h"
#include "service/store/store.h"

namespace healthpill::web {

// How trainers connect, for the page to show.
struct TrainerAddresses {
  std::optional<std::string> address;  // Nothing if they cannot.
  std::string native_address;          // With TLS, if there is any.
  bool needs_token = false;
};

void AddPageRoutes(const store::Location& location, const TrainerAddresses& addresses,
                   http::Routes& routes);

}  // namespace healthpill::web
