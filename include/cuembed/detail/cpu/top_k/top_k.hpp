// Top-k on a pool of threads. Each batch of queries gets a team of them, whose members take blocks
// of rows in turn and keep their own best ranks, which are merged at the end. No score depends on
// that division, so the thread count does not change the result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

#include "cuembed/detail/cpu/top_k/score.hpp"

namespace cuembed::detail::cpu {

/// A batch's queries stay in L2.
inline constexpr std::int64_t top_k_batch_bytes = 512 << 10;

struct TopKPlan {
  /// The queries of a panel and of a batch.
  int lanes;
  int batch;
  /// The batches that are searched at once, and the threads of each.
  int teams;
  int members;
  /// The most results of a round. A larger k takes several, each a pass over the table.
  std::int64_t k;
  /// The rows that a thread takes at a time, and those whose exclusions are marked at a time.
  std::int64_t block;
  std::int64_t segment;

  TopKPlan(const CpuContext& context, const Search& search) {
    const std::int64_t queries = search.queries.rows;
    const std::int64_t rows = std::max<std::int64_t>(search.positions, 1);
    const std::int64_t query_bytes = search.queries.width * std::int64_t{sizeof(float)};
    const std::int64_t row_bytes = search.table.code_bytes();
    const double work = static_cast<double>(rows) * static_cast<double>(row_cost(row_bytes)) *
                        (1 + static_cast<double>(queries) / 8);
    const int threads = context.threads_for_bytes(static_cast<std::int64_t>(std::min(work, 1e15)));
    lanes = queries > 4 && query_bytes <= top_k_batch_bytes ? panel_queries : 1;

    // The best ranks, the queries and the marks of excluded rows each get a part of the scratch.
    const std::int64_t part = std::min(search.scratch_limit, std::int64_t{1} << 40) / 4;
    const std::int64_t thread_ranks = part / std::int64_t{sizeof(Rank)} / threads;
    k = std::clamp<std::int64_t>(std::min(search.k, rows), 1, thread_ranks / 2);
    // Under 64 queries, a batch would wait for memory.
    const std::int64_t share =
        std::clamp<std::int64_t>(ceil_div<std::int64_t>(queries, threads), 64, 256);
    const std::int64_t most = std::max<std::int64_t>(top_k_batch_bytes / query_bytes, 1);
    batch = static_cast<int>(std::min({round_up<std::int64_t>(std::min(share, most), lanes),
                                       queries, thread_ranks / BestRanks::capacity(k)}));
    const std::int64_t batch_bytes = round_up(batch, lanes) * query_bytes;
    teams = static_cast<int>(std::clamp<std::int64_t>(
        std::min(ceil_div<std::int64_t>(queries, batch), part / batch_bytes), 1, threads));
    while (threads % teams > threads / 8) --teams;
    members = threads / teams;

    block =
        round_up<std::int64_t>(std::min<std::int64_t>(rows_per_task(row_bytes), 512), tile_rows);
    const std::int64_t marked = round_up(part * 8 / (std::int64_t{teams} * batch), block);
    segment = std::min(round_up(rows, block), search.has_exclusions ? marked : INT64_MAX);
  }
};

class TopKSearch {
 public:
  TopKSearch(CpuContext& context, const Search& search)
      : context_(context),
        search_(search),
        plan_(context, search),
        teams_(plan_.teams),
        members_(std::size_t{1} * plan_.teams * plan_.members) {
    const std::int64_t padded = round_up(plan_.batch, plan_.lanes);
    for (Team& team : teams_) {
      team.queries = {context.take<float>(padded * search.queries.width),
                      context.take<float>(padded), 0, plan_.lanes, search.queries.width};
      team.ceilings = context.take<Rank>(plan_.batch);
      if (search.has_exclusions) team.excluded = context.take<std::uint64_t>(plan_.batch * words());
    }
    for (Member& member : members_) {
      member = {context.take<float>(tile_rows * padded),
                context.take<Rank>(plan_.batch * BestRanks::capacity(plan_.k)),
                context.take<BestRanks>(plan_.batch)};
    }
  }

  void run() {
    const std::int64_t results = std::max<std::int64_t>(search_.most_results(), 1);
    for (first_query_ = 0; first_query_ < search_.queries.rows; first_query_ += wave()) {
      context_.run_tasks(plan_.teams, [&](std::int64_t team, int /*thread*/) { start_team(team); });
      for (std::int64_t first = 0; first < results; first += plan_.k) {
        const std::int64_t k = std::min(plan_.k, results - first);
        for (std::int64_t start = 0; start == 0 || start < search_.positions;
             start += plan_.segment)
          search_segment(start, k);
        for_each_query([&](Team& team, int query) {
          finish_round(team, query, first, k, first + k == results);
        });
      }
    }
  }

 private:
  struct alignas(tuning::cache_line) Team {
    std::int64_t first_query = 0;
    QueryBatch queries{};
    /// The last rank that each query has written.
    Rank* ceilings = nullptr;
    std::uint64_t* excluded = nullptr;
    std::atomic<std::int64_t> next_block{0};
  };

  struct Member {
    float* scores;
    Rank* ranks;
    BestRanks* best;
  };

  std::int64_t wave() const { return std::int64_t{plan_.teams} * plan_.batch; }
  std::int64_t words() const { return plan_.segment / tile_rows; }

  template <class F>
  void for_each_query(const F& f) {
    const auto call = [&](std::int64_t i, int /*thread*/) {
      f(teams_[i / plan_.batch], static_cast<int>(i % plan_.batch));
    };
    context_.run_tasks(std::min(wave(), search_.queries.rows - first_query_), call,
                       plan_.teams * plan_.members);
  }

  void start_team(std::int64_t number) {
    Team& team = teams_[number];
    team.first_query = first_query_ + number * plan_.batch;
    team.queries.count = static_cast<int>(
        std::clamp<std::int64_t>(search_.queries.rows - team.first_query, 0, plan_.batch));
    team.queries.fill(search_.queries, team.first_query);
    std::fill_n(team.ceilings, plan_.batch, UINT64_MAX);
  }

  void mark_excluded(const Team& team, int query, std::int64_t start) const {
    const Lookups& bags = search_.exclude;
    std::uint64_t* const marks = team.excluded + query * words();
    std::fill_n(marks, words(), 0);
    const std::int32_t end = bags.begin_of(team.first_query + query + 1);
    for (std::int32_t at = bags.begin_of(team.first_query + query); at < end; ++at) {
      const std::int64_t row = search_.position_of(bags.indices[at]);
      if (row < start || row >= start + plan_.segment) continue;
      marks[(row - start) / tile_rows] |= std::uint64_t{1} << row % tile_rows;
    }
  }

  void search_segment(std::int64_t start, std::int64_t k) {
    if (search_.has_exclusions)
      for_each_query([&](const Team& team, int query) { mark_excluded(team, query, start); });
    const std::int64_t end = std::min<std::int64_t>(start + plan_.segment, search_.positions);
    const std::int64_t blocks = ceil_div(end - start, plan_.block);
    // Blocks are taken in a scattered order. Otherwise each of a table's rising scores would beat
    // the threshold.
    const std::int64_t jump = golden_step(blocks);
    for (Team& team : teams_) team.next_block = team.queries.count > 0 ? 0 : blocks;

    context_.run_tasks(
        static_cast<std::int64_t>(members_.size()), [&](std::int64_t number, int /*thread*/) {
          Team& team = teams_[number / plan_.members];
          const Member& member = members_[number];
          for (int query = 0; start == 0 && query < team.queries.count; ++query) {
            new (member.best + query) BestRanks(member.ranks + query * BestRanks::capacity(plan_.k),
                                                k, team.ceilings[query]);
          }
          for (std::int64_t i = team.next_block++; i < blocks; i = team.next_block++) {
            const std::int64_t first = start + i * jump % blocks * plan_.block;
            search_block(team, member, first, std::min(first + plan_.block, end));
          }
        });
  }

  void search_block(const Team& team, const Member& member, std::int64_t begin,
                    std::int64_t end) const {
    with_best_math([&](auto math) {
      math.run([&] {
        const TileScorer<decltype(math)> scorer(search_, team.queries, member.scores);
        for (std::int64_t first = begin; first < end; first += tile_rows) {
          const std::uint64_t* const excluded =
              search_.has_exclusions ? team.excluded + first % plan_.segment / tile_rows : nullptr;
          scorer.search(static_cast<std::uint32_t>(first), excluded, words(), member.best);
        }
      });
    });
  }

  /// Writes a query's `k` results from number `first` on, and after the last of them the filler.
  void finish_round(Team& team, int query, std::int64_t first, std::int64_t k, bool is_last) {
    const Member* const members = &members_[(&team - teams_.data()) * plan_.members];
    BestRanks& best = members[0].best[query];
    for (int i = 1; i < plan_.members; ++i) best.merge(members[i].best[query]);
    best.sort();
    team.ceilings[query] = best[k - 1];
    const std::int64_t number = team.first_query + query;
    const std::int64_t places = is_last ? search_.k - first : k;
    for (std::int64_t i = 0; i < places; ++i) search_.write(number, first + i, best[i]);
    search_.count(number, first, std::min(best.count(), places));
  }

  CpuContext& context_;
  const Search& search_;
  TopKPlan plan_;
  std::vector<Team> teams_;
  std::vector<Member> members_;
  std::int64_t first_query_ = 0;
};

/// It is a template so that only its callers compile the search.
template <class Searcher = TopKSearch>
void search_rows(CpuContext& context, const Search& search) {
  if (search.candidates != nullptr) {
    check_range(
        context, 0, search.positions,
        [&](std::int64_t i) { return search.candidate_fault(i).kind != FaultKind::none; },
        [&](std::int64_t i) { return search.candidate_fault(i); });
  }
  if (search.queries.rows > 0) Searcher(context, search).run();
}

}  // namespace cuembed::detail::cpu
