// The page, and the routes from which it reads the store.
#pragma once

#include <optional>
#include <string>

#include "service/http/route.h"

namespace healthpill::web {

// `address` is where trainers connect, if they can.
void AddPageRoutes(const store::Location& location, const std::optional<std::string>& address,
                   http::Routes& routes);

}  // namespace healthpill::web
