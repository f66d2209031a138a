// Package verbs calls libibverbs, which it loads on first use, without cgo.
//
// This file restates the parts of <infiniband/verbs.h> that the package uses. A tag names the C
// field, and abi_test.go has the C compiler confirm every offset, size and constant. The library
// allocates the structures marked "prefix", so only their first fields are given.
package verbs

type cDevice struct { // prefix
	_         [20]byte
	transport int32    `c:"transport_type"`
	name      [64]byte `c:"name"`
}

// Posting and polling are inline functions in C, which call through these pointers.
type cContext struct { // prefix
	_        [8]uintptr
	allocMW  uintptr `c:"ops.alloc_mw"`
	bindMW   uintptr `c:"ops.bind_mw"`
	freeMW   uintptr `c:"ops.dealloc_mw"`
	_        uintptr
	pollCQ   uintptr `c:"ops.poll_cq"`
	notifyCQ uintptr `c:"ops.req_notify_cq"`
	_        [12]uintptr
	postSend uintptr `c:"ops.post_send"`
	postRecv uintptr `c:"ops.post_recv"`
	_        [5]uintptr
	_        int32
	eventFD  int32 `c:"async_fd"`
}

type cEvent struct {
	port int32 `c:"element.port_num"`
	_    int32
	kind int32 `c:"event_type"`
	_    int32
}

type cDeviceAttr struct {
	_            [108]byte
	_            int32
	maxQueue     int32  `c:"max_qp_wr"`
	capabilities uint32 `c:"device_cap_flags"`
	_            [3]int32
	maxCQE       int32 `c:"max_cqe"`
	_            [2]int32
	maxReadsIn   int32 `c:"max_qp_rd_atom"`
	_            [2]int32
	maxReadsOut  int32 `c:"max_qp_init_rd_atom"`
	_            [67]byte
	ports        uint8 `c:"phys_port_cnt"`
	_            [4]byte
}

type cPortAttr struct {
	state      int32 `c:"state"`
	_          int32
	mtu        int32 `c:"active_mtu"`
	gids       int32 `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [8]byte
	partitions uint16 `c:"pkey_tbl_len"`
	lid        uint16 `c:"lid"`
	_          [10]byte
	linkLayer  uint8 `c:"link_layer"`
	flags      uint8 `c:"flags"`
	_          [4]byte
}

// A GID is an address of a port.
type GID struct {
	Address   [16]byte `c:"gid"`
	Index     uint32   `c:"gid_index"`
	Port      uint32   `c:"port_num"`
	Type      uint32   `c:"gid_type"`
	Interface uint32   `c:"ndev_ifindex"`
}

type cMR struct { // prefix
	_    [36]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type cMW struct { // prefix
	_    [2]uintptr
	rkey uint32 `c:"rkey"`
}

type cMWBind struct {
	_      uint64
	flags  uint32  `c:"send_flags"`
	mr     uintptr `c:"bind_info.mr"`
	addr   uintptr `c:"bind_info.addr"`
	length uint64  `c:"bind_info.length"`
	access Access  `c:"bind_info.mw_access_flags"`
}

type cChannel struct { // prefix
	_  uintptr
	fd int32 `c:"fd"`
}

type cQP struct { // prefix
	_      [52]byte
	number uint32 `c:"qp_num"`
}

type cQPInitAttr struct {
	_        uintptr
	sendCQ   uintptr `c:"send_cq"`
	recvCQ   uintptr `c:"recv_cq"`
	_        uintptr
	sends    uint32 `c:"cap.max_send_wr"`
	receives uint32 `c:"cap.max_recv_wr"`
	sendSGEs uint32 `c:"cap.max_send_sge"`
	recvSGEs uint32 `c:"cap.max_recv_sge"`
	inline   uint32 `c:"cap.max_inline_data"`
	kind     int32  `c:"qp_type"`
	_        int32
}

type cQPAttr struct {
	state        int32 `c:"qp_state"`
	_            int32
	mtu          int32 `c:"path_mtu"`
	_            [2]uint32
	recvPSN      uint32 `c:"rq_psn"`
	sendPSN      uint32 `c:"sq_psn"`
	peer         uint32 `c:"dest_qp_num"`
	access       Access `c:"qp_access_flags"`
	_            [5]uint32
	gid          [16]byte `c:"ah_attr.grh.dgid"`
	_            uint32
	gidIndex     uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit     uint8 `c:"ah_attr.grh.hop_limit"`
	trafficClass uint8 `c:"ah_attr.grh.traffic_class"`
	_            uint8
	lid          uint16 `c:"ah_attr.dlid"`
	level        uint8  `c:"ah_attr.sl"`
	_            [2]uint8
	global       uint8 `c:"ah_attr.is_global"`
	pathPort     uint8 `c:"ah_attr.port_num"`
	_            [33]byte
	partition    uint16 `c:"pkey_index"`
	_            [4]byte
	readsOut     uint8 `c:"max_rd_atomic"`
	readsIn      uint8 `c:"max_dest_rd_atomic"`
	rnrTimer     uint8 `c:"min_rnr_timer"`
	port         uint8 `c:"port_num"`
	timeout      uint8 `c:"timeout"`
	retries      uint8 `c:"retry_cnt"`
	rnrRetries   uint8 `c:"rnr_retry"`
	_            [11]byte
}

type cSGE struct {
	addr   uintptr `c:"addr"`
	length uint32  `c:"length"`
	lkey   uint32  `c:"lkey"`
}

type cSendWR struct {
	id        uint64 `c:"wr_id"`
	_         uintptr
	list      *cSGE  `c:"sg_list"`
	entries   int32  `c:"num_sge"`
	opcode    Opcode `c:"opcode"`
	flags     uint32 `c:"send_flags"`
	immediate uint32 `c:"imm_data"`
	remote    uint64 `c:"wr.rdma.remote_addr"`
	rkey      uint32 `c:"wr.rdma.rkey"`
	_         [76]byte
}

type cRecvWR struct {
	id   uint64   `c:"wr_id"`
	next *cRecvWR `c:"next"`
	_    [2]uintptr
}

// A Completion reports a request that is over. If Status is not Success, only ID is also valid.
type Completion struct {
	ID        uint64 `c:"wr_id"`
	Status    Status `c:"status"`
	_         [2]uint32
	Bytes     uint32 `c:"byte_len"`
	Immediate uint32 `c:"imm_data"`
	_         [20]byte
}

// Access says who may do what with memory. This process may always read it.
type Access uint32

// The kinds of access.
const (
	LocalWrite  Access = 1
	RemoteWrite Access = 2
	RemoteRead  Access = 4
	BindWindows Access = 16
)

// Opcode is what a request does.
type Opcode int32

// The requests.
const (
	Write              Opcode = 0
	WriteWithImmediate Opcode = 1
	Read               Opcode = 4
)

// Status is how a request ended.
type Status int32

// The statuses that callers tell apart.
const (
	Success         Status = 0
	AccessRefused   Status = 10
	RetriesExceeded Status = 12
)

// The types of GID.
const (
	GIDInfiniBand = 0
	GIDRoCEv1     = 1
	GIDRoCEv2     = 2
)

const (
	relaxedOrder  = 1 << 20
	eventCQError  = 0
	eventFatal    = 8
	eventPortUp   = 9
	eventPortDown = 10
	transportIB   = 0
	capWindows    = 1 << 17
	portActive    = 4
	linkEthernet  = 2
	flagNeedsGRH  = 1
	mtu256        = 1
	forkUnneeded  = 2
	windowType1   = 1
	qpReliable    = 2
	sendSignaled  = 2
	sendInline    = 8
	stateInit     = 1
	stateReceive  = 2
	stateSend     = 3
	setState      = 1 << 0
	setAccess     = 1 << 3
	setPKey       = 1 << 4
	setPort       = 1 << 5
	setPath       = 1 << 7
	setMTU        = 1 << 8
	setTimeout    = 1 << 9
	setRetries    = 1 << 10
	setRNRRetries = 1 << 11
	setRecvPSN    = 1 << 12
	setReadsOut   = 1 << 13
	setRNRTimer   = 1 << 15
	setSendPSN    = 1 << 16
	setReadsIn    = 1 << 17
	setPeer       = 1 << 20
)
