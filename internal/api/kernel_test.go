//go:build linux

package api

import (
	"regexp"
	"strings"
	"testing"
)

var (
	hidden     = regexp.MustCompile(`(?ms)^namespace detail \{.*?^\}  // namespace detail|^ (private|protected):.*?(?:^\};)|//[^\n]*`)
	definition = regexp.MustCompile(`^(?:class|struct) (?:alignas\(\d+\) )?(\w+).*\{`)
	method     = regexp.MustCompile(`^  __device__ (.*?) (\w+)\((.*?)\)( const)? \{`)
	fields     = regexp.MustCompile(`^  (\w+ \w+(?:, \w+)*);`)
	alias      = regexp.MustCompile(`^using (.*);`)
	lastWord   = regexp.MustCompile(` \w+(,|$)`)
)

// kernelAPI reads what kernels may use from the text of tutti.cuh. They are compiled with the header of their
// version, so layouts are no promise.
func kernelAPI(header string) (api list) {
	var class string
	for _, line := range lines(hidden.ReplaceAllString(header, "")) {
		if m := definition.FindStringSubmatch(line); m != nil {
			class = m[1]
		} else if m := method.FindStringSubmatch(line); m != nil {
			api.addf("cuh tutti::%s::%s(%s)%s %s", class, m[2], lastWord.ReplaceAllString(m[3], "$1"), m[4], m[1])
		} else if m := fields.FindStringSubmatch(line); m != nil {
			api.addf("cuh tutti::%s has %s", class, m[1])
		} else if m := alias.FindStringSubmatch(line); m != nil {
			api.addf("cuh tutti::%s", m[1])
		} else if strings.Contains(line, "__device__") {
			api.addf("cuh %s", strings.TrimSpace(line))
		}
	}
	return api
}

func TestBreaksInTheKernelsHeaderAreCaught(t *testing.T) {
	judge(t, "p.cuh", `namespace detail {
__device__ inline void fence() {}
}  // namespace detail
struct alignas(16) Trigger {
  u64 a, b;
};
class Queue {
 public:
  __device__ bool wait(u64 ticket) const { return true; }
 private:
  u64 slots_;
};
`, func(folder string) []string { return kernelAPI(read(t, folder+"/p.cuh")) }, []change{
		{"a, b", "b, a", breaks},
		{"u64 ticket", "u32 ticket", breaks},
		{" const {", " {", breaks},
		{"public", "private", breaks},
		{" private:", "  __device__ void push() {}\n private:", adds},
		{"ticket", "number", harmless},
		{"slots_", "size_", harmless},
		{"fence", "barrier", harmless},
	})
}
