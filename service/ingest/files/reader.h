// Reads ranks' files as a store, where they lie. It decodes only the sections that a query needs.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "service/ingest/files/catalog.h"
#include "service/store/reader.h"

namespace healthpill::files {

struct CatalogedFile {
  RankFile file;
  std::shared_ptr<Cataloger> cataloger;
  std::shared_ptr<TensorTable> tensors;  // Of its run.
};

// By run, rank and attempt.
using CatalogedFiles = std::vector<CatalogedFile>;

// While files are being cataloged, `progress` is now and then given the share that is done, and 1
// at the end. It may be empty.
std::unique_ptr<store::Reader> MakeReader(std::shared_ptr<const CatalogedFiles> sources,
                                          std::function<void(double)> progress = {});

}  // namespace healthpill::files
