#include <algorithm>

#include "cpu/entry_points.h"
#include "cpu/permutations/subsets.h"

namespace dstl::DSTL_ISA {

void select_subsets(const SubsetArgs& args, ThreadTeam team) { fill_subsets(args, team); }

}  // namespace dstl::DSTL_ISA
