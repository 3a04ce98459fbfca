#include "service/cli/pills.h"

#include <fmt/ostream.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <vector>

#include "kernels/status_macros.h"
#include "service/cli/columns.h"
#include "service/cli/csv.h"
#include "service/cli/stores.h"
#include "service/diagnosis/job_steps.h"
#include "service/model/json.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

using Format = PillsOptions::Format;

void PrintTable(const Attempt& attempt, const Step& step, const std::vector<Record>& records,
                Terminal terminal) {
  fmt::print(terminal.out, "run {}, rank {}, attempt {}, step {}{}{}{}\n", Printable(attempt.run),
             attempt.rank, attempt.number, step.number,
             step.global_step ? fmt::format(" (global step {})", *step.global_step) : "",
             step.is_summary                           ? ", summary"
             : step.filtered && attempt.filters_itself ? ", light"
                                                       : "",
             step.skipped.value_or(false) ? ", skipped" : "");
  fmt::print(terminal.out, "  {}  {:18} {:14} {}\n", SummaryHeader(), "type", "role", "tensor");
  for (const Record& record : records) {
    const std::string counts = NonFiniteCounts(record.summary);
    fmt::print(terminal.out, "  {}  {:18} {:14} {}{}\n",
               SummaryColumns(record.summary, terminal.colour), TypeAndShape(record),
               Name(record.role), Printable(record.tensor),
               counts.empty() ? "" : fmt::format("  ({})", counts));
  }
  terminal.out << '\n';
}

void PrintStep(Format format, const Attempt& attempt, const Step& step,
               const std::vector<Record>& records, Terminal terminal) {
  if (format == Format::kTable) {
    PrintTable(attempt, step, records, terminal);
    return;
  }
  for (const Record& record : records) {
    terminal.out << (format == Format::kCsv ? CsvRow(attempt, step, record)
                                            : Dump(ToJson(attempt, step, record)))
                 << '\n';
  }
}

// Goes by step and then by rank. Returns how many shards were left as they are.
absl::StatusOr<int64_t> VisitMerged(store::Reader& reader, store::AttemptSpan of_run,
                                    const store::RecordFilter& filter,
                                    const store::Reader::StepVisitor& visit) {
  HP_ASSIGN_OR_RETURN(const auto ranks,
                      diagnosis::Timeline::OfRanks(reader, of_run, filter.numbers()));
  HP_ASSIGN_OR_RETURN(const auto numbers, diagnosis::StepNumbers(reader, ranks, filter));
  HP_ASSIGN_OR_RETURN(store::TensorIds tensors, reader.MatchingTensors(of_run[0].run, filter));
  diagnosis::JobSteps steps(reader, ranks, numbers, std::move(tensors));
  int64_t left = 0;
  for (size_t i = 0; i < numbers.size(); ++i) {
    HP_ASSIGN_OR_RETURN(diagnosis::JobStep step, steps.Next());
    left += diagnosis::MergeShards(step);
    for (diagnosis::RankStep& rank : step) {
      // A bad tensor's pill takes its finite shards too.
      std::erase_if(rank.records, [&](const Record& record) {
        return filter.only_bad && !HasNonFinite(record.summary);
      });
      if (!rank.records.empty()) visit(*rank.attempt, rank.step, rank.records);
    }
  }
  return left;
}

// Returns how many messages got no record.
absl::StatusOr<int64_t> VisitStore(store::Reader& reader,
                                   std::vector<store::StoredAttempt> attempts,
                                   const PillsOptions& options, Terminal terminal,
                                   const store::Reader::StepVisitor& visit) {
  std::erase_if(attempts, [&](const Attempt& attempt) {
    return attempt.rank != options.rank.value_or(attempt.rank) ||
           attempt.number != options.attempt.value_or(attempt.number);
  });
  if (!options.merge_shards) {
    HP_RETURN_IF_ERROR(reader.ForEachStep(attempts, options.filter, visit));
    return reader.CountRejects(attempts);
  }
  for (const store::AttemptSpan of_run : store::SplitByRun(attempts)) {
    HP_ASSIGN_OR_RETURN(const int64_t left, VisitMerged(reader, of_run, options.filter, visit));
    if (left == 0) continue;
    fmt::print(terminal.notes, "{} left unmerged, since other ranks' are missing.\n",
               Counted(left, "shard"));
  }
  return reader.CountRejects(attempts);
}

}  // namespace

absl::Status PrintPills(const PillsOptions& options, Terminal terminal) {
  const store::Location location = WithRankFiles(options.store, terminal);
  std::vector<std::unique_ptr<store::Reader>> readers;
  if (options.run.empty()) {
    HP_ASSIGN_OR_RETURN(readers, store::OpenReaders(location));
  } else {
    HP_ASSIGN_OR_RETURN(readers.emplace_back(), store::OpenReaderOfRun(location, options.run));
  }
  ColumnWriter columns(terminal.out);
  bool has_printed = false;
  const auto print = [&](const Attempt& attempt, const Step& step,
                         const std::vector<Record>& records) {
    has_printed = true;
    options.format == Format::kColumns
        ? columns.Write(attempt, step, records)
        : PrintStep(options.format, attempt, step, records, terminal);
  };
  int64_t rejects = 0;
  for (const auto& reader : readers) {
    HP_ASSIGN_OR_RETURN(
        std::vector<store::StoredAttempt> attempts,
        options.run.empty() ? reader->Attempts() : AttemptsOfRun(*reader, options.run));
    if (options.format == Format::kCsv && reader == readers[0]) terminal.out << CsvHeader() << '\n';
    HP_ASSIGN_OR_RETURN(const int64_t of_store,
                        VisitStore(*reader, std::move(attempts), options, terminal, print));
    rejects += of_store;
  }
  if (options.format == Format::kColumns) columns.Flush();

  if (has_printed && options.format == Format::kTable) terminal.out << kBarLegend << '\n';
  if (!has_printed && options.format != Format::kColumns) {
    terminal.notes << "No record matches. `healthpill runs` lists the runs and their steps.\n";
  }
  if (rejects > 0) {
    fmt::print(terminal.notes, "{} got no record. `healthpill runs` says why.\n",
               Counted(rejects, "message"));
  }
  return absl::OkStatus();
}

}  // namespace healthpill::cli
