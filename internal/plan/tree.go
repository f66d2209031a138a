package plan

import (
	"math"
	"math/bits"
)

// A node is a team's place in a tree, up or down which pieces flow. A line is a tree too.
//
// Heights say in which stage a node acts. A leaf's is 0, a parent's is greater than its children's,
// and the root's is top.
type node struct {
	parent   int // -1 for the root
	children []child

	height, parentHeight, top int
}

type child struct {
	team int
	leaf bool
}

// line returns this team's node in the line that starts at root and goes round in direction.
func (b *builder) line(root, direction int) node {
	top := b.count() - 1
	depth := mod((b.team-root)*direction, b.count())
	at := node{parent: -1, height: top - depth, parentHeight: top - depth + 1, top: top}
	if depth > 0 {
		at.parent = b.beside(-direction)
	}
	if depth < top {
		at.children = []child{{b.beside(direction), depth+1 == top}}
	}
	return at
}

// binaryTree returns this team's node in one of two binary trees that hang from root.
//
// The other teams have the positions 1 to m, in order, and a position's height is its number of
// trailing zero bits. In tree 1 all positions are one higher, so no team is an inner node of both.
// Each therefore sends and receives at most the data's size when the pieces alternate between them.
func (b *builder) binaryTree(root, which int) node {
	m := b.count() - 1
	top := bits.Len(uint(m))
	teamAt := func(p int) int { return (root + 1 + mod(p-1-which, m)) % b.count() }
	childAt := func(p int) child { return child{teamAt(p), p&1 == 1} }
	if b.team == root {
		return node{parent: -1, children: []child{childAt(1 << (top - 1))}, height: top, top: top}
	}
	p := (mod(b.team-root-1, b.count())+which)%m + 1
	at := node{parent: root, height: bits.TrailingZeros(uint(p)), parentHeight: top, top: top}
	for h := at.height + 1; h < top; h++ {
		if above := (p>>h | 1) << h; above <= m {
			at.parent, at.parentHeight = teamAt(above), h
			break
		}
	}
	if half := 1 << at.height >> 1; half > 0 {
		at.children = append(at.children, childAt(p-half))
		if p < m {
			at.children = append(at.children, childAt(p+min(half, 1<<(bits.Len(uint(m-p))-1))))
		}
	}
	return at
}

// reduceUp reduces the elements s toward the root's leader, who puts them into result.
func (b *builder) reduceUp(at node, s span, result region) {
	start := b.stage
	b.stage = start + at.height
	below := make([]Operand, 0, 2)
	for _, c := range at.children {
		below = append(below, b.fromTeam(c.team, c.leaf))
	}
	var sum region
	switch {
	case at.parent < 0:
		b.combine(result, true, s, below...)
	case len(below) == 0:
		sum = b.contribution(s)
	default:
		sum = b.partial(s.len())
		b.combine(sum, false, s, below...)
	}
	if at.parent >= 0 {
		b.stage = start + at.parentHeight
		b.sendTo(at.parent, sum)
	}
	b.stage = start + at.top + 1
}

// spreadDown copies the elements s of Dst from the root's leader to all ranks.
func (b *builder) spreadDown(at node, s span) {
	end := b.stage + at.top
	if at.parent >= 0 {
		b.stage = end - at.parentHeight
		b.recvFrom(at.parent, b.dst(s))
	}
	b.stage = end - at.height
	for _, c := range at.children {
		b.sendTo(c.team, b.dst(s))
	}
	b.share(b.dst(s), s)
}

// mostPieces keeps the plans of a long pipeline quick to build.
const mostPieces = 16384

// pipelinePiece returns the bytes of a piece in a pipeline of so many hops. Small pieces fill it
// sooner, and large ones need fewer messages; the sum of the two costs is least at a square root.
func (s shape) pipelinePiece(hops int) int {
	link := s.layout.slowest(reference) // in a tree, the order of an element's sum depends on its piece
	messageBytes := 2 * link.Message / link.perByte()
	best := int(math.Sqrt(float64(s.wideBytes() / hops * int(messageBytes))))
	return min(max(best, leastPieceBytes, s.wideBytes()/mostPieces), s.pieceBytes)
}

func (s shape) treeDepth() int     { return bits.Len(uint(s.count() - 1)) }
func (s shape) treePieces() blocks { return s.pieces(s.pipelinePiece(2 * s.treeDepth())) }
func (s shape) linePieces() blocks { return s.pieces(s.pipelinePiece(s.count())) }

// eachTreePiece calls run for each piece, with this team's node in the piece's tree.
func (b *builder) eachTreePiece(root int, run func(at node, piece span)) {
	trees := [2]node{b.binaryTree(root, 0), b.binaryTree(root, 1)}
	pieces := b.treePieces()
	for k := range b.pipeline(pieces.n, 2, 1) {
		b.rail = k / 2 % b.smallest
		run(trees[k%2], pieces.at(k))
	}
}

// eachLinePiece calls run for each piece, with this team's node in the line.
func (b *builder) eachLinePiece(root, direction int, run func(at node, piece span)) {
	at, pieces := b.line(root, direction), b.linePieces()
	for k := range b.pipeline(pieces.n, 1, 1) {
		b.rail = k % b.smallest
		run(at, pieces.at(k))
	}
}

// rootTeam makes the root lead its team, and returns that.
func (b *builder) rootTeam() int {
	b.rooted = true
	return b.of[b.Root]
}

func (b *builder) reduceToRoot(at node, piece span) { b.reduceUp(at, piece, b.dst(piece)) }

func treeBroadcast(b *builder) { b.eachTreePiece(b.rootTeam(), b.spreadDown) }
func treeReduce(b *builder)    { b.eachTreePiece(b.rootTeam(), b.reduceToRoot) }
func ringBroadcast(b *builder) { b.eachLinePiece(b.rootTeam(), +1, b.spreadDown) }
func ringReduce(b *builder)    { b.eachLinePiece(b.rootTeam(), -1, b.reduceToRoot) }

func treeAllReduce(b *builder) {
	b.eachTreePiece(0, func(at node, piece span) {
		b.reduceToRoot(at, piece)
		b.spreadDown(at, piece)
	})
}
