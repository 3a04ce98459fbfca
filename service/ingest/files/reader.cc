#include "service/ingest/files/reader.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <ranges>
#include <set>
#include <utility>

#include "service/diagnosis/rules/earlier_steps.h"
#include "service/ingest/files/parallel.h"

namespace healthpill::files {
namespace {

using store::AttemptSpan;
using store::Interval;
using store::StepKey;
using store::StoredAttempt;
using store::TensorIds;

constexpr std::chrono::milliseconds kProgressPause{200};

struct Outline {
  std::map<std::string, Node> nodes;
  std::map<std::string, std::vector<Frame>> frames;  // By node.
  std::map<std::string, std::string> sources;        // By path.

  void Add(Entry entry) {
    if (auto* graph = std::get_if<Graph>(&entry)) {
      for (const Node& node : graph->nodes) nodes[node.name] = node;
    } else if (auto* traceback = std::get_if<Traceback>(&entry)) {
      frames[traceback->node] = std::move(traceback->frames);
    } else if (auto* source = std::get_if<SourceFile>(&entry)) {
      sources[source->path] = std::move(source->text);
    }
  }
};

// What one reader knows of one attempt.
struct Opened {
  const CatalogedFile* source = nullptr;
  std::shared_ptr<const Catalog> catalog;
  std::optional<Outline> outline;
  std::set<std::string> blind_spots;  // Met in its sections, after it was cataloged.
};

// The records of some steps in one section.
struct Extract {
  Opened* attempt;
  uint32_t section;
  std::map<int64_t, std::vector<Record>> steps;
  std::vector<std::string> blind_spots;

  void Read(const TensorIds& tensors, bool only_bad) {
    const auto is_wanted = [&](const Record& record) {
      return (!only_bad || HasNonFinite(record.summary)) &&
             (!tensors || std::ranges::binary_search(*tensors, TensorId(record)));
    };
    Decoder decoder(attempt->source->file, [&](Entry entry) {
      if (auto* record = std::get_if<Record>(&entry); record && is_wanted(*record)) {
        steps[record->step].push_back(std::move(*record));
      } else if (auto* fact = std::get_if<Fact>(&entry); fact && fact->kind == Fact::kBlindSpot) {
        blind_spots.push_back(std::move(fact->subject));
      }
    });
    decoder.Decode(attempt->catalog->sections[section],
                   [&](v1::Batch& batch, uint64_t, const Piece&) { KeepOnlyWantedSteps(batch); });
  }

  // Of a step's summaries, the last counts.
  void KeepOnlyWantedSteps(v1::Batch& batch) {
    v1::Batch kept;
    kept.set_time_us(batch.time_us());
    std::set<int64_t> summarized;
    for (v1::Step& step : *batch.mutable_steps() | std::views::reverse) {
      const auto wanted = steps.find(step.number());
      if (wanted == steps.end() ||
          step.has_summary() != attempt->catalog->steps.Find(step.number())->step.is_summary ||
          (step.has_summary() && !summarized.insert(step.number()).second)) {
        continue;
      }
      if (step.has_summary()) wanted->second.clear();
      *kept.add_steps() = std::move(step);
    }
    std::ranges::reverse(*kept.mutable_steps());
    batch = std::move(kept);
  }
};

// A step that was sent twice has each record once.
void PutInOrder(std::vector<Record>& records) {
  if (!std::ranges::is_sorted(records, {}, &Record::order)) {
    std::ranges::stable_sort(records, {}, &Record::order);
  }
  records.erase(std::ranges::unique(records, {}, &Record::order).begin(), records.end());
}

class FilesReader final : public store::Reader {
 public:
  FilesReader(std::shared_ptr<const CatalogedFiles> sources, std::function<void(double)> progress)
      : sources_(std::move(sources)), progress_(std::move(progress)) {
    for (const CatalogedFile& source : *sources_) opened_[source.file.attempt.id].source = &source;
  }

  absl::StatusOr<std::vector<StoredAttempt>> AttemptsOf(
      const std::optional<std::string>& run) override {
    std::vector<StoredAttempt> attempts;
    for (const CatalogedFile& source : *sources_) {
      if (!run || source.file.attempt.run == *run) attempts.push_back(source.file.attempt);
    }
    return attempts;
  }

  Lists<store::StoredStep> StepsOfEach(AttemptSpan attempts, Interval numbers) override {
    return OfEach(attempts, [&](const Opened& each) { return each.catalog->steps.Steps(numbers); });
  }

  Lists<store::StepGroup> GroupSteps(AttemptSpan attempts) override {
    return OfEach(attempts, [](const Opened& each) { return each.catalog->steps.Groups(); });
  }

  Lists<store::Digest> Digests(AttemptSpan attempts, Interval steps, uint64_t width) override {
    return OfEach(attempts,
                  [&](const Opened& each) { return each.catalog->steps.Digests(steps, width); });
  }

  Lists<Record> RecordsOfEach(std::span<const StepKey> steps, const TensorIds& tensors,
                              bool only_bad) override {
    std::vector<Extract> extracts = PlanExtracts(steps, only_bad);
    ForEachInParallel(extracts.size(), [&](size_t i) { extracts[i].Read(tensors, only_bad); });
    std::map<std::pair<int64_t, int64_t>, size_t> places;  // By attempt and step.
    for (size_t i = 0; i < steps.size(); ++i) {
      places.try_emplace({steps[i].attempt->id, steps[i].step}, i);
    }
    std::vector<std::vector<Record>> lists(steps.size());
    for (Extract& extract : extracts) {
      extract.attempt->blind_spots.insert(extract.blind_spots.begin(), extract.blind_spots.end());
      for (auto& [number, records] : extract.steps) {
        auto& list = lists[places[{extract.attempt->source->file.attempt.id, number}]];
        list.insert(list.end(), std::move_iterator(records.begin()),
                    std::move_iterator(records.end()));
        records = std::vector<Record>();
      }
    }
    for (size_t i = 0; i < steps.size(); ++i) {
      const size_t first = places[{steps[i].attempt->id, steps[i].step}];
      if (first < i) lists[i] = lists[first];
      PutInOrder(lists[i]);
    }
    return lists;
  }

  Lists<store::MagnitudeSample> Magnitudes(std::span<const StepKey> steps,
                                           const TensorIds& tensors) override {
    return OfRecords(steps, tensors, /*only_bad=*/false, [](const StepKey&, const Record& record) {
      store::MagnitudeSample sample{TensorId(record), record.order};
      const auto* pill = std::get_if<Pill>(&record.summary);
      if (pill != nullptr && pill->finite() > 0) sample.magnitude = Magnitude(*pill);
      return sample;
    });
  }

  Lists<store::BadRecord> BadRecordsOfEach(std::span<const StepKey> steps,
                                           const TensorIds& tensors) override {
    const auto to_bad = [&](const StepKey& key, const Record& record) {
      const int64_t id = TensorId(record);
      const auto tensor = tensors_[key.attempt->run].try_emplace(id, TensorOf(record)).first;
      return store::BadRecord{id, &tensor->second, NonFiniteKinds(record.summary)};
    };
    return OfRecords(steps, tensors, /*only_bad=*/true, to_bad);
  }

  Lists<Finding> Findings(AttemptSpan attempts, int64_t since) override {
    return OfEach(attempts, [&](const Opened& each) {
      std::vector<Finding> findings;
      for (const auto& [key, finding] : each.catalog->findings) {
        if (finding.is_confirmed || finding.last_step.value_or(since) >= since) {
          findings.push_back(finding);
        }
      }
      std::ranges::stable_sort(findings, {}, [](const Finding& finding) {
        return std::pair(finding.found_step, finding.order);
      });
      return findings;
    });
  }

  Lists<store::Format1Spike> Format1Spikes(AttemptSpan attempts) override {
    return std::vector<std::vector<store::Format1Spike>>(attempts.size());
  }

  Lists<Fact> Facts(AttemptSpan attempts) override {
    return OfEach(attempts, [](const Opened& each) {
      std::vector<Fact> facts = each.source->file.facts;
      for (const auto& [key, fact] : each.catalog->facts) facts.push_back(fact);
      for (const std::string& sentence : each.blind_spots) {
        const std::string kind(Fact::kBlindSpot);
        if (!each.catalog->facts.contains({0, kind, sentence})) facts.push_back({kind, sentence});
      }
      std::ranges::stable_sort(facts, {}, &Fact::step);
      return facts;
    });
  }

  absl::StatusOr<const store::Tensors*> TensorsOf(const std::string& run) override {
    const std::vector<Opened*> attempts = Open(*AttemptsOf(run));
    if (!attempts.empty()) attempts[0]->source->tensors->AddAllTo(tensors_[run]);
    return &tensors_[run];
  }

  absl::StatusOr<std::vector<Graph>> Graphs(const StoredAttempt& attempt, int64_t first) override {
    if (first > 0) return std::vector<Graph>();
    Graph graph{.is_outline = true};
    for (const auto& [name, node] : OutlineOf(attempt).nodes) graph.nodes.push_back(node);
    return std::vector{std::move(graph)};
  }

  absl::StatusOr<std::vector<Frame>> Frames(const StoredAttempt& attempt,
                                            const std::string& node) override {
    const auto& frames = OutlineOf(attempt).frames;
    return frames.contains(node) ? frames.at(node) : std::vector<Frame>();
  }

  absl::StatusOr<std::optional<std::string>> Source(const StoredAttempt& attempt,
                                                    const std::string& path) override {
    const auto& sources = OutlineOf(attempt).sources;
    return sources.contains(path) ? std::optional(sources.at(path)) : std::nullopt;
  }

  Lists<store::RejectGroup> Rejects(AttemptSpan attempts) override {
    return OfEach(attempts, [](const Opened& each) { return each.catalog->rejects; });
  }

 private:
  template <class List>
  std::vector<std::invoke_result_t<List, const Opened&>> OfEach(AttemptSpan attempts, List list) {
    std::vector<std::invoke_result_t<List, const Opened&>> lists;
    for (const Opened* each : Open(attempts)) lists.push_back(list(*each));
    return lists;
  }

  // Reads a few steps at a time, since far less is kept of them than is read.
  template <class Convert, class Kept = std::invoke_result_t<Convert, StepKey, Record>>
  std::vector<std::vector<Kept>> OfRecords(std::span<const StepKey> steps, const TensorIds& tensors,
                                           bool only_bad, Convert convert) {
    constexpr size_t kStepsAtOnce = 64;
    std::vector<std::vector<Kept>> lists(steps.size());
    for (size_t first = 0; first < steps.size(); first += kStepsAtOnce) {
      const auto some = steps.subspan(first, std::min(kStepsAtOnce, steps.size() - first));
      const std::vector<std::vector<Record>> records = *RecordsOfEach(some, tensors, only_bad);
      for (size_t i = 0; i < some.size(); ++i) {
        for (const Record& each : records[i]) lists[first + i].push_back(convert(some[i], each));
      }
    }
    return lists;
  }

  std::vector<Opened*> Open(AttemptSpan attempts) {
    std::vector<Opened*> asked;
    for (const StoredAttempt& attempt : attempts) asked.push_back(&opened_.at(attempt.id));
    LoadCatalogs({asked.begin(), asked.end()});
    return asked;
  }

  // Gives them their catalogs, which then stay as they are for as long as this reader lives.
  void LoadCatalogs(const std::set<Opened*>& attempts) {
    std::vector<Opened*> due;
    uint64_t all_bytes = 0;
    for (Opened* attempt : attempts) {
      if (attempt->catalog) continue;
      due.push_back(attempt);
      all_bytes += attempt->source->file.version.size;
    }
    if (due.empty()) return;
    std::atomic<uint64_t> done = 0;
    const auto catalog = [&](size_t i) {
      const CatalogedFile& source = *due[i]->source;
      const auto recall = [&](int64_t step) { return StepsBefore(source, step); };
      due[i]->catalog = source.cataloger->Update(source.file, recall, done);
    };
    std::future<void> work = std::async(progress_ ? std::launch::async : std::launch::deferred,
                                        [&] { ForEachInParallel(due.size(), catalog); });
    while (work.wait_for(kProgressPause) == std::future_status::timeout) {
      progress_(static_cast<double>(done) / static_cast<double>(all_bytes));
    }
    work.get();
    if (progress_) progress_(1);
  }

  // By a reader of the rank's earlier attempts alone, since this one is being cataloged.
  static rules::EarlierSteps StepsBefore(const CatalogedFile& resumed, int64_t step) {
    const StoredAttempt& attempt = resumed.file.attempt;
    if (attempt.number == 0 || step <= 0) return {};
    FilesReader earlier(std::make_shared<CatalogedFiles>(&resumed - attempt.number, &resumed), {});
    return diagnosis::LoadEarlierSteps(earlier, *earlier.Attempts(), attempt, step)
        .value_or(rules::EarlierSteps());
  }

  // In the order of each file.
  std::vector<Extract> PlanExtracts(std::span<const StepKey> steps, bool only_bad) {
    std::set<Opened*> attempts;
    for (const StepKey& key : steps) attempts.insert(&opened_.at(key.attempt->id));
    LoadCatalogs(attempts);
    std::map<std::pair<Opened*, uint32_t>, std::map<int64_t, std::vector<Record>>> by_section;
    for (const StepKey& key : steps) {
      Opened& attempt = opened_.at(key.attempt->id);
      const StepList::Range* range = attempt.catalog->steps.Find(key.step);
      if (range == nullptr || (only_bad && range->step.bad_records == 0)) continue;
      for (const uint32_t section : range->sections) by_section[{&attempt, section}][key.step];
    }
    std::vector<Extract> extracts;
    extracts.reserve(by_section.size());
    for (auto& [place, wanted] : by_section) {
      extracts.push_back({place.first, place.second, std::move(wanted)});
    }
    return extracts;
  }

  const Outline& OutlineOf(const StoredAttempt& attempt) {
    Opened& opened = *Open({&attempt, 1})[0];
    if (opened.outline) return *opened.outline;
    Outline& outline = opened.outline.emplace();
    Decoder decoder(opened.source->file, std::bind_front(&Outline::Add, &outline));
    for (const ByteRange frame : opened.catalog->outline_frames) {
      decoder.Decode(frame, [](v1::Batch& batch, uint64_t, const Piece&) { batch.clear_steps(); });
    }
    return outline;
  }

  const std::shared_ptr<const CatalogedFiles> sources_;
  const std::function<void(double)> progress_;
  std::map<int64_t, Opened> opened_;               // By the attempt's id.
  std::map<std::string, store::Tensors> tensors_;  // By run.
};

}  // namespace

std::unique_ptr<store::Reader> MakeReader(std::shared_ptr<const CatalogedFiles> sources,
                                          std::function<void(double)> progress) {
  return std::make_unique<FilesReader>(std::move(sources), std::move(progress));
}

}  // namespace healthpill::files
