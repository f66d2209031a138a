package verbs

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

var structures = map[string]struct {
	value  any
	prefix bool
}{
	"ibv_device": {cDevice{}, true}, "ibv_context": {cContext{}, true}, "ibv_mr": {cMR{}, true}, "ibv_mw": {cMW{}, true},
	"ibv_comp_channel": {cChannel{}, true}, "ibv_qp": {cQP{}, true},
	"ibv_device_attr": {value: cDeviceAttr{}}, "ibv_port_attr": {value: cPortAttr{}}, "ibv_gid_entry": {value: GID{}},
	"ibv_mw_bind": {value: cMWBind{}}, "ibv_qp_init_attr": {value: cQPInitAttr{}}, "ibv_qp_attr": {value: cQPAttr{}},
	"ibv_async_event": {value: cEvent{}},
	"ibv_sge":         {value: cSGE{}}, "ibv_send_wr": {value: cSendWR{}}, "ibv_recv_wr": {value: cRecvWR{}}, "ibv_wc": {value: Completion{}},
}

var constants = map[string]int{
	"IBV_ACCESS_LOCAL_WRITE": int(LocalWrite), "IBV_ACCESS_REMOTE_WRITE": int(RemoteWrite),
	"IBV_ACCESS_REMOTE_READ": int(RemoteRead), "IBV_ACCESS_MW_BIND": int(BindWindows),
	"IBV_WR_RDMA_WRITE": int(Write), "IBV_WR_RDMA_WRITE_WITH_IMM": int(WriteWithImmediate), "IBV_WR_RDMA_READ": int(Read),
	"IBV_WC_SUCCESS": int(Success), "IBV_WC_REM_ACCESS_ERR": int(AccessRefused), "IBV_WC_RETRY_EXC_ERR": int(RetriesExceeded),
	"IBV_GID_TYPE_IB": GIDInfiniBand, "IBV_GID_TYPE_ROCE_V1": GIDRoCEv1, "IBV_GID_TYPE_ROCE_V2": GIDRoCEv2,
	"IBV_TRANSPORT_IB": transportIB, "IBV_DEVICE_MEM_WINDOW": capWindows, "IBV_PORT_ACTIVE": portActive,
	"IBV_LINK_LAYER_ETHERNET": linkEthernet, "IBV_QPF_GRH_REQUIRED": flagNeedsGRH, "IBV_MTU_256": mtu256,
	"IBV_FORK_UNNEEDED": forkUnneeded, "IBV_MW_TYPE_1": windowType1, "IBV_QPT_RC": qpReliable,
	"IBV_SEND_SIGNALED": sendSignaled, "IBV_SEND_INLINE": sendInline,
	"IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateReceive, "IBV_QPS_RTS": stateSend,
	"IBV_QP_STATE": setState, "IBV_QP_ACCESS_FLAGS": setAccess, "IBV_QP_PKEY_INDEX": setPKey, "IBV_QP_PORT": setPort,
	"IBV_QP_AV": setPath, "IBV_QP_PATH_MTU": setMTU, "IBV_QP_TIMEOUT": setTimeout, "IBV_QP_RETRY_CNT": setRetries,
	"IBV_QP_RNR_RETRY": setRNRRetries, "IBV_QP_RQ_PSN": setRecvPSN, "IBV_QP_MAX_QP_RD_ATOMIC": setReadsOut,
	"IBV_QP_MIN_RNR_TIMER": setRNRTimer, "IBV_QP_SQ_PSN": setSendPSN, "IBV_QP_MAX_DEST_RD_ATOMIC": setReadsIn,
	"IBV_QP_DEST_QPN": setPeer, "IBV_ACCESS_RELAXED_ORDERING": relaxedOrder, "IBV_EVENT_CQ_ERR": eventCQError,
	"IBV_EVENT_DEVICE_FATAL": eventFatal, "IBV_EVENT_PORT_ACTIVE": eventPortUp, "IBV_EVENT_PORT_ERR": eventPortDown,
}

// assumptions returns C expressions, and the values that Go takes them to have.
func assumptions(t *testing.T) map[string]int {
	all := map[string]int{"IBV_MTU_4096": mtuCode(4096)}
	for name, value := range constants {
		all[name] = value
	}
	for name, s := range structures {
		typ := reflect.TypeOf(s.value)
		if !s.prefix {
			all[fmt.Sprintf("sizeof(struct %s)", name)] = int(typ.Size())
		}
		for field := range typ.Fields() {
			if c := field.Tag.Get("c"); c != "" {
				all[fmt.Sprintf("offsetof(struct %s, %s)", name, c)] = int(field.Offset)
				all[fmt.Sprintf("sizeof(((struct %s *)0)->%s)", name, c)] = int(field.Type.Size())
			} else if field.Name != "_" {
				t.Errorf("%v.%s names no C field", typ, field.Name)
			}
		}
	}
	return all
}

func TestLayoutsAndConstantsAreThoseOfC(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("libibverbs is for Linux")
	}
	cc := testenv.Program(t, "cc")
	want := assumptions(t)
	source := "#include <stdio.h>\n#include <infiniband/verbs.h>\nint main(void) {\n"
	for expression := range want {
		source += fmt.Sprintf("printf(\"%%s=%%ld\\n\", %q, (long)(%s));\n", expression, expression)
	}
	program := filepath.Join(t.TempDir(), "abi")
	compile := exec.Command(cc, "-x", "c", "-o", program, "-")
	compile.Stdin = strings.NewReader(source + "}\n")
	if out, err := compile.CombinedOutput(); strings.Contains(string(out), "verbs.h: No such file") {
		testenv.Lacks(t, "Debian's libibverbs-dev")
	} else if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	out, err := exec.Command(program).Output()
	if err != nil {
		t.Fatal(err)
	}
	got := map[string]string{}
	for line := range strings.Lines(string(out)) {
		expression, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		got[expression] = value
	}
	for expression, value := range want {
		if got[expression] != fmt.Sprint(value) {
			t.Errorf("%s is %s in C, but %d in Go", expression, got[expression], value)
		}
	}
}

func TestNoAssumptionIsLeftOut(t *testing.T) {
	file, err := parser.ParseFile(token.NewFileSet(), "abi.go", nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	var structs, values int
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.StructType:
			structs++
		case *ast.ValueSpec:
			values += len(node.Names)
		}
	}
	if structs != len(structures) || values != len(constants) {
		t.Errorf("abi.go has %d structures and %d constants, but the test knows %d and %d", structs, values, len(structures), len(constants))
	}
}
